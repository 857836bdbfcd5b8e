"""OpenKE's layout: `train2id.txt` and the other splits contain a count, then head, tail and relation ids.

The map files `entity2id.txt` and `relation2id.txt` contain a count, then a name and its id on each line.
"""

import re

from bigkge.readers.dialect import WHITESPACE, FileLayout
from bigkge.readers.id_files import ID_PATTERN, IdFormat
from bigkge.readers.text_blocks import strip_compression_suffix
from bigkge.utils.locations import Location

OPENKE_FORMAT = IdFormat(
    name="OpenKE",
    map_file_names=("entity2id.txt", "relation2id.txt"),
    # The name ends at the last tab, or else at the last run of spaces.
    map_line_pattern=re.compile(rf"(?P<name>.+(?=\t)|.*[^ ])(?:\t *| +)(?P<id>{ID_PATTERN})[ \t]*"),
    layouts=(
        FileLayout(WHITESPACE, 3, {"head": 0, "relation": 2, "tail": 1}),
        FileLayout(WHITESPACE, 4, {"head": 0, "relation": 2, "tail": 1, "label": 3}),
    ),
)


def is_openke(path: Location) -> bool:
    return strip_compression_suffix(path).stem.endswith("2id")
