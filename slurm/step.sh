#!/usr/bin/env bash
# Run a bigkge command on every node of the current allocation, with one torchrun per node.
set -euo pipefail
launch_directory=$(dirname "$0")/../launch
# srun inherits sbatch's --export, so under --export=NONE the step would lose the variables that the scripts set.
# When one node fails, the others get --wait seconds to name the failed rank and record it in status.json.
srun_command=(srun --ntasks-per-node=1 --export=ALL --kill-on-bad-exit=0 --wait=120)
# Some versions of srun do not inherit --cpus-per-task from sbatch.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
    srun_command+=("--cpus-per-task=$SLURM_CPUS_PER_TASK")
fi

if ((SLURM_JOB_NUM_NODES == 1)); then
    exec "${srun_command[@]}" "$launch_directory/one-machine.sh" "$@"
fi
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export MASTER_ADDR
# Jobs that share a node get different ports, below the kernel's ephemeral port range.
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export NODES=$SLURM_JOB_NUM_NODES
# shellcheck disable=SC2016 # each node expands SLURM_NODEID
exec "${srun_command[@]}" bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' - "$launch_directory/several-machines.sh" "$@"
