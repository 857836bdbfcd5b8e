"""What the name of a file or a directory says about its split."""

import re
from typing import NamedTuple

from bigkge.readers.arrow import PARQUET_SUFFIXES
from bigkge.readers.json_lines import JSON_LINES_SUFFIXES
from bigkge.readers.libkge import LIBKGE_SUFFIX
from bigkge.readers.rdf import RDF_SUFFIXES
from bigkge.readers.text_blocks import strip_compression_suffix
from bigkge.utils.locations import Location

SPLIT_BY_ALIAS = {
    "train": "train",
    "training": "train",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "test": "test",
    "testing": "test",
}
ALIASES = "|".join(SPLIT_BY_ALIAS)
DATA_SUFFIXES = (
    *(".txt", ".tsv", ".csv", ".tab", ".triples", LIBKGE_SUFFIX),
    *JSON_LINES_SUFFIXES,
    *RDF_SUFFIXES,
    *PARQUET_SUFFIXES,
)
# Beside a split in another format, such a file is usually a copy, a cache or a configuration. Alone, it is the split.
FALLBACK_SUFFIXES = (
    *(".json", ".xlsx", ".xls", ".ods", ".pkl", ".pickle", ".pt", ".npy", ".npz", ".arrow", ".feather"),
    *(".rdf", ".owl", ".xml", ".jsonld", ".graphml", ".tar", ".tgz", ".7z", ".rar"),
)
# Examples: train, wordnet-mlj12-train, split=train, train2id, train_triples, train2, train-00000-of-00004
SPLIT_NAME_PATTERN = re.compile(
    r"(?P<prefix>.*[-_.= ])?"
    rf"(?P<alias>{ALIASES})"
    r"(?:2id|[-_]triples)?"
    r"(?:[-_.]?(?:(?:part|shard|chunk)[-_.]?)?(?P<shard_number>\d+)(?:-of-(?P<shard_count>\d+).*)?)?"
)
# Examples: train_extra, train (1), trainB, moreTrain, trainaa, trainset
SPLIT_WORD_PATTERN = re.compile(
    rf"(?:(?<![a-zA-Z])|(?<=[a-z])(?=[A-Z]))(?P<alias>(?i:{ALIASES}))(?:set|data|a?[a-z])?(?![a-z])"
)
# Words in the names of files that are derived from a split, or that describe it.
DERIVED_FILE_PATTERN = re.compile(
    r"sample|without_unseen|2id_all|neg(?:ative)?s?(?![a-z])|candidate|label|score|predict|rank|result|metric|quer(?:y|ies)"
    r"|(?<![a-z])(?:logs?|stats|statistics|notes|ids|entities|entity|relations|pairs|mentions)(?![a-z])"
)


class SplitName(NamedTuple):
    split: str
    base_name: str  # without the shard number and the suffixes
    shard_number: int | None
    shard_count: int | None
    is_fallback: bool


def parse_split_name(entry: Location) -> SplitName | None:
    """Return None unless the whole name of `entry` is that of a split, or of one of its shards."""
    name = strip_compression_suffix(entry)
    has_fallback_suffix = name.suffix in FALLBACK_SUFFIXES
    match = SPLIT_NAME_PATTERN.fullmatch(
        name.stem if has_fallback_suffix or name.suffix in DATA_SUFFIXES else name.name
    )
    if not match or (has_fallback_suffix and match["prefix"]):
        return None
    return SplitName(
        split=SPLIT_BY_ALIAS[match["alias"]],
        base_name=(match["prefix"] or "") + match["alias"],
        shard_number=int(match["shard_number"]) if match["shard_number"] else None,
        shard_count=int(match["shard_count"]) if match["shard_count"] else None,
        is_fallback=has_fallback_suffix or entry.suffix.lower() in (".zip", ".xz"),
    )


def find_resembled_split(entry: Location) -> str | None:
    """Return the split that `entry` could be a part of, judged by a word in its name."""
    match = SPLIT_WORD_PATTERN.search(entry.name)
    if not match or DERIVED_FILE_PATTERN.search(entry.name.lower()) or not has_data_suffix(entry):
        return None
    return SPLIT_BY_ALIAS[match["alias"].lower()]


def has_data_suffix(entry: Location) -> bool:
    """A file without a suffix counts, and so does one that `split` or a browser numbered, such as train.txt.1."""
    suffix = strip_compression_suffix(entry).suffix
    return suffix in DATA_SUFFIXES or re.fullmatch(r"|\.(?:part)?\d+|\.a[a-z]", suffix) is not None
