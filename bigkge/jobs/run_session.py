"""A job's exclusive use of a run directory: the lease, status.json, and stop requests."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from bigkge.distributed.context import DistributedContext
from bigkge.errors import InputError, PeerLostError
from bigkge.storage.run_directory import RunDirectory
from bigkge.utils.lease import Lease, acquire_lease
from bigkge.utils.signals import catch_stop_signals


class RunSession:
    """The status of a run that has a model changes only after `mark_running`, so a rejected job leaves it unchanged."""

    def __init__(
        self, context: DistributedContext, run: RunDirectory, lease: Lease, is_signal_received: Callable[[], bool]
    ) -> None:
        self.context = context
        self.run = run
        self._lease = lease
        self._is_signal_received = is_signal_received

    def is_stop_requested(self) -> bool:
        """Return whether this rank has received a stop signal or, on rank 0, finds the stop file.

        Rank 0 raises if it has lost the lease. Jobs call this before each write, so they never overwrite another job's.
        """
        if self.context.rank != 0:
            return self._is_signal_received()
        self._lease.require_held()
        return self._is_signal_received() or self.run.stop_file.exists()

    def mark_running(self) -> None:
        if self.context.rank == 0:
            self.run.write_status("running")

    def mark_failed(self, message: str) -> None:
        with suppress(OSError):  # a full disk must not mask the original error
            self.set_final_status("failed", error=message)

    def set_final_status(self, state: str, **details: str) -> None:
        """Any rank may call this, since rank 0 may be the one that died. Only the first call has an effect."""
        if self._lease.is_held() and self.run.read_state() == "running":
            self.run.write_status(state, **details)
            self.run.stop_file.unlink(missing_ok=True)


@contextmanager
def open_run_session(context: DistributedContext, run: RunDirectory) -> Iterator[RunSession]:
    """Every rank enters this. On exit, the run's status is "finished", "stopped" or "failed"."""
    with ExitStack() as stack:

        def acquire_run() -> Lease:
            run.create()
            lease = stack.enter_context(acquire_lease(run.path, context.log_on_rank_zero))
            run.remove_temporary_files()
            if not run.has_model():
                run.write_status("running")
            return lease

        lease = Lease(**context.run_on_rank_zero(lambda: acquire_run()._asdict()))
        session = RunSession(context, run, lease, stack.enter_context(catch_stop_signals()))
        if context.heartbeat:
            stack.callback(setattr, context.heartbeat, "on_peer_failure", context.heartbeat.on_peer_failure)
            context.heartbeat.on_peer_failure = session.mark_failed

        try:
            [is_lease_missing] = context.all_reduce_any(not lease.is_held())
            if is_lease_missing:
                raise InputError(f"{run.path} is not the same directory on every host: put it on a shared file system")
            yield session
        except KeyboardInterrupt:
            if context.rank == 0:
                session.set_final_status("stopped")
            raise
        except BaseException as error:
            if context.rank == 0 or not isinstance(error, PeerLostError):
                session.mark_failed(str(error) or type(error).__name__)
            raise
        if context.rank == 0:
            session.set_final_status("finished")
