"""The result of a baseline trainer, and the parsing of its output."""

import re
from dataclasses import dataclass

from tools.commands import MAX_ERROR_OUTPUT_LENGTH

NUMBER_PATTERN = r"(\d[\d.e+-]*)"


@dataclass(frozen=True)
class BaselineResult:
    """`training_seconds` covers only the training loop. `mrr` is the filtered test MRR, if it was requested."""

    training_seconds: float
    triple_count: int
    mrr: float | None = None
    ranking_seconds: float | None = None

    @property
    def triples_per_second(self) -> float:
        return self.triple_count / self.training_seconds


def parse_numbers(pattern: str, output: str, expected_count: int) -> list[float]:
    """Return the number at `#` in each match of the regular expression `pattern` in `output`."""
    matches = re.findall(pattern.replace("#", NUMBER_PATTERN), output)
    if len(matches) != expected_count:
        excerpt = output[-MAX_ERROR_OUTPUT_LENGTH:]
        raise RuntimeError(f"expected {expected_count} matches of {pattern!r}, found {len(matches)} in:\n{excerpt}")
    return [float(match) for match in matches]


def parse_number(pattern: str, output: str) -> float:
    """Return the number at `#` in the only match of `pattern` in `output`."""
    return parse_numbers(pattern, output, expected_count=1)[0]
