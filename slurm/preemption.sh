# shellcheck shell=bash
# Sourced by train.sbatch and evaluate.sbatch.

# Succeed if SLURM has pre-empted this job and its GraceTime is running. SLURM then sends SIGTERM to the step, and
# records a job that exits as failed instead of requeuing it. In other states it has already requeued or cancelled it.
is_in_preemption_grace_time() {
    local job_description
    # A site may set SLURM_TIME_FORMAT to a format that does not start with a digit.
    job_description=$(SLURM_TIME_FORMAT=standard scontrol show job "$SLURM_JOB_ID")
    [[ $job_description == *JobState=RUNNING* && $job_description =~ [[:space:]]PreemptTime=[0-9] ]]
}

requeue_preempted_job() {
    echo "Pre-empted. Requeuing." >&2
    scontrol requeue "$SLURM_JOB_ID"
}
