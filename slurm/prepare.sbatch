#!/usr/bin/env bash
#SBATCH --job-name=bigkge-prepare
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Prepare a dataset. This needs one node and no GPU. A pre-empted job restarts from the beginning.
#
#   sbatch slurm/prepare.sbatch /shared/graph --out /shared/graph.data
set -euo pipefail
exec "${PYTHON:-python}" -m bigkge.prepare "$@"
