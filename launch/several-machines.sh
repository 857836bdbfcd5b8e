#!/usr/bin/env bash
# Run a bigkge command under torchrun on several machines. Start it once on each, with the same arguments.
#
#   NODES=2 NODE_RANK=0 MASTER_ADDR=10.0.0.1 launch/several-machines.sh train --data /shared/graph --out /shared/run
#
#   NODES        the number of machines
#   NODE_RANK    the index of this machine, from 0
#   MASTER_ADDR  an address of machine 0 that every machine can reach
#   MASTER_PORT  a free port on machine 0 (default: 29500)
#
# torchrun.sh lists the other environment variables.
set -euo pipefail
# shellcheck source=launch/torchrun.sh
source "$(dirname "$0")/torchrun.sh"

rendezvous_flags=(
    --nnodes="${NODES:?set it to the number of machines}"
    --node-rank="${NODE_RANK:?set it to the index of this machine, from 0}"
    --master-addr="${MASTER_ADDR:?set it to the address of machine 0}"
    --master-port="${MASTER_PORT:-29500}"
)

# A rank plans and packs its exchanges on one thread, which cannot keep many cores busy.
cores_per_rank=4
core_count=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc) # these variables would override the count
cpu_rank_count=$((core_count < cores_per_rank ? 1 : core_count / cores_per_rank))

resolve_address() {
    getent ahostsv4 "$1" | awk 'NR == 1 { print $1 }'
}

# gloo listens on the address of the host name, which many systems map to loopback.
# In that case, use the interface of the route to machine 0.
if [[ -z ${GLOO_SOCKET_IFNAME:-} && $(resolve_address "$HOSTNAME") =~ ^(127\.|$) ]] && command -v ip >/dev/null; then
    source_address=$(ip -o route get "$(resolve_address "$MASTER_ADDR")" | sed -n 's/.* src \([^ ]*\).*/\1/p')
    GLOO_SOCKET_IFNAME=$(ip -o address show to "$source_address" | awk 'NR == 1 { print $2 }')
    export GLOO_SOCKET_IFNAME
fi
exec_torchrun "$@"
