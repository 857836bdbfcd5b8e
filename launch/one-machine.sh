#!/usr/bin/env bash
# Run a bigkge command under torchrun on this machine. torchrun.sh lists the environment variables.
#
#   RANKS=8 launch/one-machine.sh train --data graph/ --out runs/first
set -euo pipefail
# shellcheck source=launch/torchrun.sh
source "$(dirname "$0")/torchrun.sh"

rendezvous_flags=(--standalone --local-addr=127.0.0.1)
cpu_rank_count=1
exec_torchrun "$@"
