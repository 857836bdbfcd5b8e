"""Reading a file, which may be compressed, as chunks of bytes."""

import lzma
import re
from collections.abc import Iterator
from io import BufferedReader

import pyarrow as pa

from bigkge.errors import InputError
from bigkge.readers.archives import open_binary
from bigkge.readers.unsupported_formats import SIGNATURE_BYTES, reject_unsupported_binary
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".zst", ".zstd", ".xz", ".zip")
# The content decides, because a browser may decompress a download and keep its name.
COMPRESSION_PATTERN = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<xz>\xfd7zXZ\0)"
)


def read_chunks(path: Location, chunk_bytes: int) -> Iterator[bytes]:
    """Yield the decompressed content. Reject a binary format that is not read."""
    with open_binary(path) as file:
        match = COMPRESSION_PATTERN.match(file.peek(SIGNATURE_BYTES))
        compression = match.lastgroup if match else None
        try:
            stream = _open_decompressor(file, compression)
            chunk = stream.read(chunk_bytes)
            reject_unsupported_binary(path, chunk)
            while chunk:
                yield chunk
                chunk = stream.read(chunk_bytes)
        except (OSError, EOFError, lzma.LZMAError) as error:
            location = escape_control_characters(path)
            raise InputError(f"{location} cannot be read as {compression or 'text'}: {error}") from None


def _open_decompressor(file: BufferedReader, compression: str | None) -> BufferedReader | lzma.LZMAFile | pa.NativeFile:
    if compression == "xz":  # Arrow has no codec for it
        return lzma.LZMAFile(file)
    return pa.CompressedInputStream(file, compression) if compression else file
