"""Validation of paths, and of the arguments of Python calls."""

import os
import re
import reprlib
from pathlib import Path
from typing import Any

import msgspec
lazy import numpy as np

from bigkge.errors import InputError
from bigkge.utils.formatting import escape_control_characters, quote_value, redact_credentials

# `Path` collapses the `//` of a URL, so the common schemes are also recognised as directory names.
URL_PATTERN = re.compile(
    r"[a-z0-9]://|(^|/)(s3[an]?|gs|gcs|az|azure|abfss?|wasbs?|adl|oss|r2|hf|hdfs|dbfs|https?|s?ftp|ssh|file):(/|$)",
    re.IGNORECASE,
)


def validate_path(value: Any, name: str) -> Path:
    """Return `value` as a local path. `name` is the parameter, for error messages."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be a path, not {reprlib.repr(value)}")
    # `str` comes first, since `os.fspath` makes a cloud library's path object download its file.
    if URL_PATTERN.search(str(value)):
        url = escape_control_characters(redact_credentials(str(value)))
        raise InputError(
            f"{name} {url} is a URL, but must be a path: a run, a prepared dataset and a config stay on a file system"
        )
    path = Path(os.fsdecode(value))
    try:
        path.lstat()
    except FileNotFoundError, NotADirectoryError:
        pass
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{name} {quote_value(str(path))} cannot be used: {cause}") from None
    return path


def validate_optional_path(value: Any, name: str) -> Path | None:
    return None if value is None else validate_path(value, name)


def convert_numpy_scalar(value: Any) -> Any:
    """Return the Python equivalent of a numpy scalar. Any other value is returned unchanged."""
    if isinstance(value, np.floating):
        return float(str(value))  # `item` would turn float32(0.1) into 0.10000000149
    return value.item() if isinstance(value, np.generic) else value


def validate_argument(value: Any, name: str, expected_type: Any) -> Any:
    """Return `value`, which may be a numpy scalar, as `expected_type`. 0 and 1 are accepted as booleans."""
    value = convert_numpy_scalar(value)
    is_integer_flag = type(value) is int and expected_type in (bool, bool | None)
    try:
        return msgspec.convert(value, expected_type, strict=not is_integer_flag)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{name} = {reprlib.repr(value)}: {error}") from None
