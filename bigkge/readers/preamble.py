"""The lines above the rows of delimited text: comments, and Excel's `sep=` line."""

import io
import re
from typing import NamedTuple

from bigkge.readers.text_blocks import TextBlock

COMMENT_MARKERS = (b"#", b"%")
SEPARATOR_HINT_PATTERN = re.compile(r'"?sep=(?P<separator>[^"\r\n])"?[,;\t]*\r?\n?', re.IGNORECASE)


class Preamble(NamedTuple):
    marked_lines: list[TextBlock]  # each starts with a comment marker, but may be a row whose first name does
    body: TextBlock  # the lines below, from which the dialect is detected
    separator: str | None = None
    separator_line_number: int | None = None


def split_preamble(block: TextBlock) -> Preamble:
    marked_lines = []
    separator = None
    separator_line_number = None
    offset = 0
    line_number = block.first_line_number
    for line in io.TextIOWrapper(io.BytesIO(block.text), "utf-8", newline=""):
        text = line.encode()
        hint = SEPARATOR_HINT_PATTERN.fullmatch(line)
        if hint and separator is None:
            separator = hint["separator"]
            separator_line_number = line_number
        elif text.startswith(COMMENT_MARKERS):
            marked_lines.append(TextBlock(line_number, text))
        elif line.strip(" \t,;\r\n"):
            return Preamble(marked_lines, TextBlock(line_number, block.text[offset:]), separator, separator_line_number)
        offset += len(text)
        line_number += 1
    # Every line is marked, as in a graph of hashtags. The last is the least likely to be a comment.
    body = marked_lines.pop() if marked_lines else TextBlock(line_number, b"")
    return Preamble(marked_lines, body, separator, separator_line_number)
