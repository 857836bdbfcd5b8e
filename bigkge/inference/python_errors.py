"""Error messages for Python callers, in which each command-line flag becomes the parameter of the same name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec

from bigkge.config.read_options import SEPARATORS
from bigkge.config.training_config import SETTING_NAMES, TrainingConfig
from bigkge.errors import InputError

BOOLEAN_PARAMETERS = {
    *("drop_incomplete", "evaluate", "header", "keep_known", "mark_unknown", "overwrite", "skip_unknown"),
    *("strip", "weights"),
    *(field.encode_name for field in msgspec.structs.fields(TrainingConfig) if field.type is bool),
}
PARAMETERS = {
    *("candidates", "columns", "config", "data", "device", "encoding", "exclude_pairs", "holdout", "holdout_seed"),
    *("init", "labels", "limit", "out", "preset", "relation", "separator", "split", "threads", "top", "triples"),
    *SETTING_NAMES,
    *BOOLEAN_PARAMETERS,
}

QUOTED_TEXT = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`)"""
WORD_VALUES = "|".join(["auto", "cpu", "cuda", *SEPARATORS])
# Quoted text is matched so that it is skipped: it is a user's name or a whole command.
FLAG_PATTERN = re.compile(
    rf"""
    {QUOTED_TEXT}
    | (?<![^\s(])--(?P<negation>no-)?(?P<name>[a-z][a-z0-9-]*)(?![\w/]|\.\w)
      (?:\ (?:
          (?P<text>\w+(?:,\w+)+|(?:{WORD_VALUES})(?![\w/-]))
          | (?P<literal>{QUOTED_TEXT}|-?\d+(?:\.\d+)?(?:e[+-]?\d+)?(?![\w/]))
      ))?
    """,
    re.VERBOSE,
)


@contextmanager
def name_python_parameters(**parameter_by_flag: str) -> Iterator[None]:
    """Rewrite the message of an InputError, such as `--holdout 0.05` to `holdout=0.05`. Also a decorator.

    `parameter_by_flag` has the parameters whose names differ from those of their flags.
    """
    try:
        yield
    except InputError as error:
        error.args = (FLAG_PATTERN.sub(partial(_convert_flag, parameter_by_flag), str(error)),)
        raise


def iterate_with_python_errors[Item](items: Iterator[Item]) -> Iterator[Item]:
    with name_python_parameters():
        yield from items


def _convert_flag(parameter_by_flag: dict[str, str], match: re.Match[str]) -> str:
    name = (match["name"] or "").replace("-", "_")
    if name not in PARAMETERS:
        return match[0]
    name = parameter_by_flag.get(name, name)
    if name in BOOLEAN_PARAMETERS:
        return f"{name}={not match['negation']}{match.string[match.end('name') : match.end()]}"
    if match["text"]:
        return f"{name}={match['text']!r}"
    return f"{name}={match['literal']}" if match["literal"] else f"`{name}`"
