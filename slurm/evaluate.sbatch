#!/usr/bin/env bash
#SBATCH --job-name=bigkge-evaluate
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Evaluate a model on the nodes and GPUs that sbatch's flags request. A pre-empted job restarts from the beginning.
# Submit from bigkge's directory, or set BIGKGE_HOME to it.
#
#   sbatch slurm/evaluate.sbatch /shared/run --json
set -euo pipefail
slurm_directory=${BIGKGE_HOME:-$SLURM_SUBMIT_DIR}/slurm
# shellcheck source=slurm/preemption.sh
source "$slurm_directory/preemption.sh"

exit_status=0
"$slurm_directory/step.sh" evaluate "$@" || exit_status=$?
if ((exit_status != 0)) && is_in_preemption_grace_time; then
    requeue_preempted_job
fi
exit "$exit_status"
