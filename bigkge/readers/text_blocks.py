"""Reading a text file, which may be compressed, as blocks of complete lines in UTF-8."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bigkge.config import limits
from bigkge.errors import InputError
from bigkge.readers.decompression import COMPRESSION_SUFFIXES, read_chunks
from bigkge.readers.unsupported_formats import JSON_DOCUMENT, reject_unsupported_suffix, reject_unsupported_text
from bigkge.utils.formatting import format_location
from bigkge.utils.locations import Location

CHUNK_BYTES = 1 << 22  # at most limits.MAX_LINE_BYTES, so that only a line that spans chunks can be too long
BLOCK_BYTES = 1 << 24
LINE_END_PATTERN = re.compile(rb"[\r\n]")
LINE_FEED = ord("\n")
CARRIAGE_RETURN = ord("\r")


@dataclass
class TextBlock:
    """Complete lines, each with its ending: LF, CRLF or CR."""

    first_line_number: int
    text: bytes


def strip_compression_suffix(path: Location) -> Path:
    """Return the file's name in lower case, without the suffix of its compression format."""
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in COMPRESSION_SUFFIXES else name


def count_lines(text: bytes) -> int:
    """Count the line endings in `text`."""
    codes = np.frombuffer(text, np.uint8)
    line_count = np.count_nonzero(codes == LINE_FEED)
    if b"\r" in text:
        is_lone_carriage_return = (codes[:-1] == CARRIAGE_RETURN) & (codes[1:] != LINE_FEED)
        line_count += np.count_nonzero(is_lone_carriage_return) + text.endswith(b"\r")
    return int(line_count)


def read_text_blocks(path: Location, encoding: str) -> Iterator[TextBlock]:
    """Yield blocks of about BLOCK_BYTES, without a byte-order mark. Reject other formats and overlong lines."""
    reject_unsupported_suffix(path, strip_compression_suffix(path).suffix)
    decoder = codecs.getincrementaldecoder(encoding)()
    chunks = read_chunks(path, CHUNK_BYTES)
    buffered_texts: list[bytes] = []
    block_line_number = 1  # of the first line in buffered_texts
    line_number = 1  # of incomplete_line
    incomplete_line = b""
    is_end_of_file = False
    while not is_end_of_file:
        chunk = next(chunks, b"")
        is_end_of_file = not chunk
        try:
            text = incomplete_line + decoder.decode(chunk, final=is_end_of_file).encode()
        except UnicodeError as error:
            valid_line_count = count_lines(incomplete_line + _decode_valid_prefix(error, encoding))
            raise InputError(
                f"{format_location(path, line_number + valid_line_count)}: this is not {encoding} text; "
                "give its encoding with --encoding (such as cp1252 or utf-16), unless it is a binary file"
            ) from None
        if line_number == 1 and not incomplete_line:
            text = text.removeprefix(codecs.BOM_UTF8)
            reject_unsupported_text(path, text)
        _validate_text(path, text, line_number)
        if is_end_of_file and text and not text.endswith(b"\n"):
            text += b"\n"

        complete_lines, incomplete_line = _split_after_last_line(text)
        buffered_texts.append(complete_lines)
        line_number += count_lines(complete_lines)
        is_block_full = sum(map(len, buffered_texts)) + CHUNK_BYTES // 2 >= BLOCK_BYTES
        if line_number > block_line_number and (is_end_of_file or is_block_full):
            yield TextBlock(block_line_number, b"".join(buffered_texts))
            buffered_texts = []
            block_line_number = line_number


def _decode_valid_prefix(error: UnicodeError, encoding: str) -> bytes:
    """Return the part of a chunk that precedes its decoding error, in UTF-8."""
    if isinstance(error, UnicodeDecodeError):
        return error.object[: error.start].decode(encoding, "ignore").encode(errors="ignore")
    return b""


def _validate_text(path: Location, text: bytes, first_line_number: int) -> None:
    """Reject a NUL byte anywhere in `text`, and a first line that is longer than the limit."""
    nul_offset = text.find(b"\0")
    if nul_offset >= 0:
        raise InputError(
            f"{format_location(path, first_line_number + count_lines(text[:nul_offset]))}: a NUL byte, "
            "so this is a binary file, or text that needs --encoding (such as utf-16)"
        )
    line_end = LINE_END_PATTERN.search(text)
    first_line_length = line_end.start() if line_end else len(text)
    if first_line_length > limits.MAX_LINE_BYTES:
        if first_line_number == 1 and text.startswith(b'{"'):
            raise JSON_DOCUMENT.create_error(path)
        raise InputError(
            f"{format_location(path, first_line_number)}: "
            f"the line is longer than the limit of {limits.MAX_LINE_BYTES:,} bytes"
        )


def _split_after_last_line(text: bytes) -> tuple[bytes, bytes]:
    """Return the complete lines of `text`, and the remainder."""
    offset = text.rfind(b"\n") + 1
    # A CR in the last byte may be the first half of a CRLF.
    offset = max(offset, text.rfind(b"\r", offset, -1) + 1)
    return text[:offset], text[offset:]
