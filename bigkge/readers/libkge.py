"""LibKGE's layout: `train.del` and the other splits contain head, relation and tail ids.

The map files `entity_ids.del` and `relation_ids.del` contain an id, a tab and its name on each line.
"""

import re

from bigkge.readers.dialect import WHITESPACE, FileLayout
from bigkge.readers.id_files import ID_PATTERN, IdFormat
from bigkge.readers.text_blocks import strip_compression_suffix
from bigkge.utils.locations import Location

LIBKGE_SUFFIX = ".del"
LIBKGE_FORMAT = IdFormat(
    name="LibKGE",
    map_file_names=("entity_ids.del", "relation_ids.del"),
    map_line_pattern=re.compile(rf"(?P<id>{ID_PATTERN})\t(?P<name>.+)"),
    layouts=(FileLayout(WHITESPACE, 3, {"head": 0, "relation": 1, "tail": 2}),),
)


def is_libkge(path: Location) -> bool:
    return strip_compression_suffix(path).suffix == LIBKGE_SUFFIX
