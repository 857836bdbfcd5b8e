"""The format of an export, which the suffix of its path selects."""

import re

from bigkge.errors import InputError
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location

TABLE_SUFFIXES = (".parquet", ".tsv")
# The suffixes of other formats. A name such as `model.v2` or `lr0.01` is a zarr group.
UNSUPPORTED_SUFFIX_PATTERN = re.compile(
    r"\.(parq|pq|[cp]sv|tab|txt|json|jsonl|ndjson|np[yz]|arrow|feather|ipc|orc|avro|h5|hdf5?|nc|mat|xlsx?"
    r"|pth?|ckpt|bin|pkl|pickle|joblib|safetensors|onnx|gguf|vec|w2v|kv|faiss|lance|db|sqlite3?|duckdb"
    r"|zip|tar|t?gz|bz2|xz|zst|lz4|7z)$",
    re.IGNORECASE,
)


def is_table_export(path: Location) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def validate_export_suffix(path: Location) -> None:
    if UNSUPPORTED_SUFFIX_PATTERN.search(path.name):
        raise InputError(
            f"--out {escape_control_characters(path)} names a format that `export` does not write: "
            "end the name in .zarr, .parquet or .tsv"
        )
