"""The results of `--model auto`, as a run stores them and as a job prints them."""

import json

import msgspec

from bigkge.config.training_config import ConfigOverrides
from bigkge.distributed.context import DistributedContext
from bigkge.storage.run_directory import RunDirectory
from bigkge.utils.atomic_write import write_text_atomically

RECORD_FILE = "model-selection.json"


class CandidateResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """The filtered validation `mrr` after `epochs` of training, or else the `failure` that prevented it."""

    mrr: float | None = None
    epochs: float = 0.0
    failure: str = ""


class SelectionRecord(msgspec.Struct):
    """The contents of RECORD_FILE. `results` apply only to the dataset `fingerprint` and the user's `overrides`."""

    fingerprint: str
    overrides: ConfigOverrides
    sample_size: int = 0
    results: dict[str, CandidateResult] = {}
    selected_model: str | None = None


def read_selection_record(context: DistributedContext, run: RunDirectory) -> SelectionRecord | None:
    """Return rank 0's record on every rank, or None if the file is missing or corrupt."""

    def read_file() -> object:
        try:
            return msgspec.to_builtins(msgspec.json.decode((run.path / RECORD_FILE).read_bytes(), type=SelectionRecord))
        except FileNotFoundError, msgspec.MsgspecError, UnicodeDecodeError:
            return None

    return msgspec.convert(context.run_on_rank_zero(read_file), SelectionRecord | None)


def write_selection_record(context: DistributedContext, run: RunDirectory, record: SelectionRecord) -> None:
    text = json.dumps(msgspec.to_builtins(record), indent=2) + "\n"
    context.run_on_rank_zero(lambda: write_text_atomically(run.path / RECORD_FILE, text))


def format_results(results: dict[str, CandidateResult]) -> str:
    lines = [f"{'model':<10}{'epochs':>8}  validation MRR"]
    for name, result in results.items():
        if result.mrr is None:
            lines.append(f"{name:<10}{'':>8}  {result.failure}")
        else:
            lines.append(f"{name:<10}{result.epochs:>8.2f}  {result.mrr:.4f}")
    return "\n".join(lines)
