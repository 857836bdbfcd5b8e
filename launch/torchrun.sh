# shellcheck shell=bash
# Sourced by one-machine.sh and several-machines.sh.
#
#   RANKS         the number of ranks on this machine (default: one per GPU; without a GPU, one that uses every core,
#                 or one for every 4 cores on several machines)
#   RESTARTS      how many times torchrun restarts the ranks after a failure (default: 0)
#   SAVE_SECONDS  how long the ranks may take to save a checkpoint after a signal (default: 30)
#   PYTHON        the interpreter in which bigkge is installed (default: python)

# Replace this shell with torchrun. The caller sets the array `rendezvous_flags`, and `cpu_rank_count`.
exec_torchrun() {
    case "${1:-}" in
    train | evaluate | export) ;;
    *)
        echo "usage: $0 train|evaluate|export [ARGUMENT...]" >&2
        exit 2
        ;;
    esac
    local default_rank_count
    # shellcheck disable=SC2154
    default_rank_count=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU') || default_rank_count=$cpu_rank_count
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} # bigkge has its own thread pool, and torchrun warns if this is unset
    export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SAVE_SECONDS:-30}
    # shellcheck disable=SC2154
    exec "${PYTHON:-python}" -m torch.distributed.run "${rendezvous_flags[@]}" \
        --nproc-per-node="${RANKS:-$default_rank_count}" --max-restarts="${RESTARTS:-0}" \
        --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
        -m "bigkge.$1" "${@:2}"
}
