"""The options that control how a source is read and split."""

from dataclasses import dataclass, replace

from bigkge.errors import InputError
from bigkge.utils.locations import Location

SEPARATORS = {"tab": "\t", "quoted-tab": "\t", "comma": ",", "semicolon": ";", "whitespace": " "}
ESCAPED_TAB = r"\t"  # what a shell passes for --separator '\t'
MAX_HOLDOUT_SEED = (1 << 32) - 1


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the flag of the same name. docs/data.md describes them."""

    columns: str | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    strip: bool | None = None  # None strips, except for a model whose own names were not stripped
    holdout: float = 0.0
    holdout_seed: int = 0
    exclude_pairs: Location | None = None
    header: bool | None = None  # None detects it
    drop_incomplete: bool = False
    weights: bool = True  # False ignores a weight column

    def __post_init__(self) -> None:
        if self.separator is not None and not _is_valid_separator(self.separator):
            raise InputError(
                f"--separator {self.separator!r} must be one character other than a quote or a line ending, "
                f"or one of {', '.join(SEPARATORS)}"
            )
        if not 0 <= self.holdout < 0.5:
            raise InputError(f"--holdout is a fraction for each of valid and test, below 0.5, not {self.holdout}")
        if not 0 <= self.holdout_seed <= MAX_HOLDOUT_SEED:
            raise InputError(f"--holdout-seed must be from 0 to {MAX_HOLDOUT_SEED}, not {self.holdout_seed}")
        try:
            "".encode(self.encoding)
        except LookupError, ValueError:
            raise InputError(f"--encoding {self.encoding!r} is not a text encoding that Python knows") from None

    def for_vocabulary(self, has_padded_names: bool) -> ReadOptions:
        """Return the options for names to look up in a model, which must be spelled as the model spells them."""
        return replace(self, strip=False) if has_padded_names and self.strip is None else self


def _is_valid_separator(separator: object) -> bool:
    if not isinstance(separator, str):
        return False
    is_one_character = len(separator) == 1 and separator not in '"\r\n\0' and not "\ud800" <= separator <= "\udfff"
    return is_one_character or separator in (*SEPARATORS, ESCAPED_TAB)


DEFAULT_READ_OPTIONS = ReadOptions()
