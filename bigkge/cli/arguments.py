"""The argument types and the flags that several commands share."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import msgspec.inspect

from bigkge.cli.location_arguments import convert_input_errors, parse_existing_location, parse_location
from bigkge.config.example_source import is_example_source, normalize_source_location
from bigkge.config.model_names import list_model_choices
from bigkge.config.read_options import SEPARATORS, ReadOptions
from bigkge.config.training_config import SETTING_NAMES, ConfigOverrides, TrainingConfig
from bigkge.utils.argument_checks import validate_path
from bigkge.utils.locations import Location

MAX_INT32 = (1 << 31) - 1
OUTPUT_SUFFIXES_HELP = ".tsv, .csv, .parquet, .json or .jsonl"


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_INT32:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to {MAX_INT32}")
    return int(text)


def parse_seconds(text: str) -> float:
    error = argparse.ArgumentTypeError(f"{text!r} is not a non-negative number of seconds")
    try:
        seconds = float(text)
    except ValueError:
        raise error from None
    if not seconds >= 0:  # also rejects NaN
        raise error
    return seconds


def parse_path(text: str) -> Path:
    """Reject a URL. Every path argument uses this, since `Path` would turn a URL into a relative path."""
    with convert_input_errors():
        return validate_path(text, "the path")


def parse_existing_path(text: str) -> Path:
    """Reject a URL, and a missing path as `parse_existing_location` does."""
    path = parse_path(text)
    parse_existing_location(text)
    return path


def parse_source(text: str) -> str | Location:
    """Accept an existing path, a URL or the name of the built-in graph."""
    if not is_example_source(text):
        parse_existing_location(text)
    return normalize_source_location(text, "the source")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=parse_existing_location, metavar="MODEL", help="run directory or export")


def add_dataset_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=parse_path,
        metavar="DATASET",
        help="prepared dataset that the model was trained on (default: the one that its run records)",
    )


def add_hardware_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("hardware")
    group.add_argument(
        "--threads",
        type=parse_positive_int,
        metavar="T",
        help="number of threads in each rank (default: the host's cores, divided among its ranks)",
    )
    group.add_argument(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="device to compute on (default: auto, which uses GPUs if there are any)",
    )
    return group


def add_config_source_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", metavar="NAME", help="built-in hyperparameters, such as paper-fb15k-transh-unif")
    parser.add_argument(
        "--config", type=parse_location, metavar="FILE.toml", help="file of hyperparameters, which override the preset"
    )


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    """Add one flag for each field of TrainingConfig."""
    group = parser.add_argument_group("hyperparameters", "The defaults depend on the graph's size and density.")
    for field in msgspec.structs.fields(TrainingConfig):
        metadata: Any = msgspec.inspect.type_info(field.type)
        flag = "--" + field.encode_name.replace("_", "-")
        group.add_argument(flag, help=metadata.extra_json_schema["description"], **_get_flag_options(metadata.type))


def _get_flag_options(field_type: msgspec.inspect.Type) -> dict[str, Any]:
    match field_type:
        case msgspec.inspect.LiteralType(values=values):
            return {"choices": values}
        case msgspec.inspect.StrType():  # only `model` has this type
            return {"choices": list_model_choices()}
        case msgspec.inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case msgspec.inspect.IntType():
            return {"type": int, "metavar": "N"}
        case _:
            return {"type": float, "metavar": "X"}


def get_config_flags(args: argparse.Namespace, names: tuple[str, ...] = SETTING_NAMES) -> ConfigOverrides:
    """Return the values of those flags among `names` that the command line gives."""
    values = {name: getattr(args, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def add_read_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input format")
    group.add_argument(
        "--columns",
        metavar="LIST",
        help="the role of each column (head,tail,relation or _,head,relation,tail,label), or the header names or "
        "numbers of the head, relation, tail and optional label columns (src,type,dst or 1,3,2); add weight=NAME "
        "or weight=NUMBER for the training triples' weights",
    )
    group.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row of a text file is a header (default: detected from its words and the other rows)",
    )
    group.add_argument(
        "--separator",
        metavar="SEPARATOR",
        help=f"field separator: one character, or one of {', '.join(SEPARATORS)} (default: detected)",
    )
    group.add_argument(
        "--encoding", default=ReadOptions.encoding, help="character encoding of text files (default: %(default)s)"
    )
    group.add_argument(
        "--strip",
        action=argparse.BooleanOptionalAction,
        help="remove leading and trailing white space from names (default: yes, unless the model's names have it)",
    )
    group.add_argument(
        "--drop-incomplete", action="store_true", help="drop and count the rows with an empty or missing name"
    )


def add_split_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("splits")
    group.add_argument(
        "--holdout",
        type=float,
        default=ReadOptions.holdout,
        metavar="FRACTION",
        help="create valid and test splits, each with this fraction of the triples; every name stays in train",
    )
    group.add_argument(
        "--holdout-seed",
        type=int,
        default=ReadOptions.holdout_seed,
        metavar="S",
        help="random seed of --holdout (default: %(default)s)",
    )
    group.add_argument(
        "--exclude-pairs",
        type=parse_location,
        metavar="FILE",
        help="file of head, tail pairs: drop the training triples that link a pair in either direction",
    )
    group.add_argument(
        "--no-weights", dest="weights", action="store_false", help="ignore the weight column of the training triples"
    )


def get_read_options(args: argparse.Namespace) -> ReadOptions:
    """Return the read options. One that the command has no flag for keeps its default."""
    names = [field.name for field in dataclasses.fields(ReadOptions) if field.name in args]
    return ReadOptions(**{name: getattr(args, name) for name in names})
