"""Training metrics, on the progress bar and in TensorBoard."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

lazy from rich.filesize import decimal
lazy from tensorboard.compat.proto.event_pb2 import Event, SessionLog
lazy from tensorboard.compat.proto.summary_pb2 import Summary
lazy from tensorboard.summary.writer.event_file_writer import EventFileWriter

from bigkge.training.trainer import Trainer
from bigkge.utils.partitioning import ceil_div
from bigkge.utils.progress import ProgressBar, show_progress


class MetricsLogger:
    """TensorBoard's step is the number of triples trained."""

    def __init__(self, trainer: Trainer, progress_bar: ProgressBar, writer: EventFileWriter | None) -> None:
        self._trainer = trainer
        self._progress_bar = progress_bar
        self._writer = writer

    def log_training(self, positions: range, loss: float, seconds: float) -> None:
        note = f"epoch {self._format_epoch(positions.stop)}, loss {loss:.4f}"
        self._progress_bar.advance(len(positions), note, seconds)
        self._write_scalars("train", positions.stop, {"loss": loss, "triples_per_second": len(positions) / seconds})
        if self._trainer.context.world_size > 1:
            traffic = self._trainer.last_traffic
            scalars = {
                "wait_fraction": traffic.wait_fraction,
                "bytes_per_triple": traffic.bytes_per_triple,
                "bytes_sent": self._trainer.total_traffic.sent_byte_count,
            }
            self._write_scalars("traffic", positions.stop, scalars)

    def log_validation(self, position: int, metrics: dict[str, float]) -> None:
        summary = f"MRR {metrics['mrr']:.4f}, Hits@10 {metrics['hits@10']:.1%}, mean rank {metrics['mr']:,.0f}"
        self._trainer.context.log_on_rank_zero(f"validation in epoch {self._format_epoch(position)}: {summary}")
        self._write_scalars("valid", position, metrics)

    def _format_epoch(self, position: int) -> str:
        epoch_size = self._trainer.dataset.count_triples("train")
        return f"{ceil_div(position, epoch_size)}/{ceil_div(self._trainer.total_triples, epoch_size)}"

    def _write_scalars(self, prefix: str, position: int, scalars: dict[str, float]) -> None:
        if self._writer:
            values = [Summary.Value(tag=f"{prefix}/{name}", simple_value=value) for name, value in scalars.items()]
            self._writer.add_event(Event(wall_time=time.time(), step=position, summary=Summary(value=values)))


@contextmanager
def open_metrics_logger(
    trainer: Trainer, start_position: int = 0, tensorboard_directory: Path | None = None
) -> Iterator[MetricsLogger]:
    """Yield a logger that writes only on rank 0, and to TensorBoard only if `tensorboard_directory` is given."""
    is_rank_zero = trainer.context.rank == 0
    with ExitStack() as stack:
        writer = None
        if is_rank_zero and tensorboard_directory is not None:
            writer = stack.enter_context(closing(EventFileWriter(str(tensorboard_directory), flush_secs=2)))
            # This event makes TensorBoard discard what a killed job logged after its last checkpoint.
            session_start = SessionLog(status=SessionLog.START)
            writer.add_event(Event(wall_time=time.time(), step=start_position + 1, session_log=session_start))
        progress_bar = stack.enter_context(
            show_progress("training", trainer.total_triples, "triples", start_position, visible=is_rank_zero)
        )
        yield MetricsLogger(trainer, progress_bar, writer)
    traffic = trainer.total_traffic
    if traffic.sent_byte_count:
        trainer.context.log_on_rank_zero(
            f"The ranks waited for {traffic.wait_fraction:.0%} of the training time, and sent "
            f"{decimal(int(traffic.sent_byte_count))}: {traffic.bytes_per_triple:,.0f} bytes per triple"
        )


def format_epochs_trained(trainer: Trainer, position: int) -> str:
    return f"{position / trainer.dataset.count_triples('train'):.2f} epochs"
