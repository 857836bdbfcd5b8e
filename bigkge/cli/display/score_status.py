"""The summary that `score` prints."""

from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from bigkge.inference.score_tables import format_read_report
from bigkge.inference.stored_model import StoredModel
from bigkge.readers.batch import TRIPLE_ROLES, ReadReport
from bigkge.utils.formatting import format_count


class StatusCounter:
    """Counts a stream of scored triples by their `status` column."""

    def __init__(self, model: StoredModel) -> None:
        self._model = model
        self._status_counts = Counter[str]()
        self._first_unknown_triple: list[str] = []

    def count_statuses(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yield `tables` unchanged."""
        for table in tables:
            counts = {row["values"]: row["counts"] for row in pc.value_counts(table["status"]).to_pylist()}
            if "unknown" in counts and not self._first_unknown_triple:
                row_index = pc.index(table["status"], "unknown").as_py()
                self._first_unknown_triple = [table[role][row_index].as_py() for role in TRIPLE_ROLES]
            self._status_counts.update(counts)
            yield table

    def format_summary(self, read_report: ReadReport) -> str:
        lines = [f"Scored {format_count(self._status_counts.total(), 'triple')}"]
        untrained_count = self._status_counts["untrained"]
        if untrained_count:
            lines.append(
                f"{untrained_count:,} marked untrained: a name is in no training triple, so the score is unreliable"
            )
        unknown_count = self._status_counts["unknown"]
        if unknown_count:
            description = self._model.describe_unknown(self._first_unknown_triple)
            lines.append(f"{unknown_count:,} marked unknown, with no score. The first has the {description}")
        return "\n".join([*lines, *format_read_report(read_report)])
