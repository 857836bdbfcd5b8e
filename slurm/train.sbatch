#!/usr/bin/env bash
#SBATCH --job-name=bigkge-train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Train, and requeue the job at each time limit or pre-emption. The arguments are those of `bigkge train`.
# Submit from bigkge's directory, or set BIGKGE_HOME to it.
#
#   sbatch slurm/train.sbatch --data /shared/graph.data --out /shared/run
#   sbatch --nodes=2 --gpus-per-node=8 slurm/train.sbatch --data /shared/graph.data --out /shared/run
set -euo pipefail
slurm_directory=${BIGKGE_HOME:-$SLURM_SUBMIT_DIR}/slurm
# shellcheck source=slurm/preemption.sh
source "$slurm_directory/preemption.sh"

run_directory=""
previous_argument=""
for argument in "$@"; do
    [[ $previous_argument == --out ]] && run_directory=$argument
    [[ $argument == --out=* ]] && run_directory=${argument#--out=}
    previous_argument=$argument
done
: "${run_directory:?--out RUN is required}"

list_checkpoints() {
    ls "$run_directory/checkpoints" 2>/dev/null || true
}
initial_checkpoints=$(list_checkpoints)

time_limit_reached=false
trap 'time_limit_reached=true' USR1
# On pre-emption or cancellation, the ranks receive SIGTERM too. Wait for their checkpoint.
trap : TERM

"$slurm_directory/step.sh" train "$@" &
step_pid=$!
while kill -0 "$step_pid" 2>/dev/null; do
    # Create the stop file in every iteration, because a job deletes an existing one when it starts.
    if $time_limit_reached && [[ -e $run_directory/status.json ]]; then
        touch "$run_directory/stop" || true
    fi
    sleep 1 || true
done
exit_status=0
wait "$step_pid" || exit_status=$?
if $time_limit_reached; then
    rm -f "$run_directory/stop"
fi

if ((exit_status == 0)) && grep -q '"state": "finished"' "$run_directory/status.json"; then
    exit 0
elif is_in_preemption_grace_time; then
    requeue_preempted_job
elif ((exit_status != 0)); then
    exit "$exit_status"
elif ! $time_limit_reached; then
    echo "Stopped on request. Submit the job again to continue." >&2
elif [[ $(list_checkpoints) == "$initial_checkpoints" ]]; then
    echo "Not requeued: the time limit came before any training. Raise --time, or run prepare.sbatch first." >&2
else
    echo "Saved a checkpoint before the time limit. Requeuing." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit 75 # the run is not finished, so jobs that depend on this one must not start
