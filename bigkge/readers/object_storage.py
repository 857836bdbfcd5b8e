"""Reading sources in object storage, where every request has a latency of tens of milliseconds."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, override

import pyarrow as pa
lazy import pyarrow.fs as arrow_fs

from bigkge.errors import InputError
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location, RemotePath
from bigkge.utils.parallel import map_in_order

REQUEST_BYTES = 1 << 23  # an object up to this size is downloaded whole
CONCURRENT_REQUESTS = 8


@dataclass
class ObjectCache:
    """What is known about the objects of one source, by key."""

    infos: dict[PurePosixPath, arrow_fs.FileInfo] = field(default_factory=dict)
    names_by_directory: dict[PurePosixPath, list[str]] = field(default_factory=dict)
    contents: dict[PurePosixPath, pa.Buffer] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class CachedRemotePath(RemotePath):
    """It shares `cache` with the paths derived from it, so that a directory's listing describes all its entries."""

    cache: ObjectCache = field(default_factory=ObjectCache, compare=False)

    @override
    def get_info(self) -> arrow_fs.FileInfo:
        if self.key not in self.cache.infos:
            if self.key.parent in self.cache.names_by_directory and self.key.name:
                return arrow_fs.FileInfo(self.object_path, arrow_fs.FileType.NotFound)
            self.cache.infos[self.key] = super().get_info()
        return self.cache.infos[self.key]

    @override
    def iterdir(self) -> Iterator[RemotePath]:
        if self.key not in self.cache.names_by_directory:
            info_by_path = self._list_entries(recursive=False)
            self.cache.infos |= {path.key: info for path, info in info_by_path.items()}
            self.cache.names_by_directory[self.key] = [path.name for path in info_by_path if path != self]
        return (self / name for name in self.cache.names_by_directory[self.key])


class ObjectReader(io.RawIOBase):
    """A seekable file that requests the following blocks concurrently, since one connection has a limited rate."""

    def __init__(self, path: RemotePath, file: pa.NativeFile) -> None:
        self._path = path
        self._file = file
        self._size = file.size()
        self._position = 0
        self._block = memoryview(b"")
        self._block_offset = -1
        self._later_blocks: Iterator[bytes] = iter(())

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    @override
    def readinto(self, buffer: Any) -> int:
        if not 0 <= self._position < self._size:
            return 0
        block_end = self._block_offset + len(self._block)
        if not self._block_offset <= self._position < block_end:
            if self._position != block_end:
                offsets = range(self._position, self._size, REQUEST_BYTES)
                self._later_blocks = map_in_order(self._read_block, offsets, CONCURRENT_REQUESTS)
            self._block = memoryview(next(self._later_blocks))
            self._block_offset = self._position
        data = self._block[self._position - self._block_offset :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    @override
    def close(self) -> None:
        self._later_blocks = iter(())  # finalizing the iterator cancels or awaits its requests
        super().close()

    def _read_block(self, offset: int) -> bytes:
        byte_count = min(REQUEST_BYTES, self._size - offset)
        with self._path.describe_errors("read"):
            block = self._file.read_at(byte_count, offset)
        if len(block) < byte_count:
            raise _create_replacement_error(self._path)
        return block


def cache_metadata(path: Location) -> Location:
    """Return `path` as the root of a source. A remote one gets an empty cache, unless it has a cache."""
    return CachedRemotePath(path.bucket, path.key) if type(path) is RemotePath else path


def prefetch_objects(paths: Sequence[Location]) -> Iterator[Location]:
    """Yield `paths`. A small object is downloaded ahead, and is in memory until the next path is requested."""
    is_remote = any(isinstance(path, CachedRemotePath) for path in paths)
    for path in map_in_order(_download_small_object, paths, CONCURRENT_REQUESTS) if is_remote else paths:
        yield path
        if isinstance(path, CachedRemotePath):
            path.cache.contents.pop(path.key, None)


def open_object(path: RemotePath) -> pa.NativeFile:
    """Open the object's prefetched contents, or else the object, of which each read is a request."""
    if isinstance(path, CachedRemotePath) and path.key in path.cache.contents:
        return pa.BufferReader(path.cache.contents[path.key])
    return path.open_input_file()


@contextmanager
def open_unchanging_object(path: RemotePath) -> Iterator[pa.NativeFile]:
    """Like `open_object`, but raise InputError on exit if the reads may have been from different versions."""
    with open_object(path) as file:
        version = file.metadata()  # with the ETag; empty for prefetched contents
        yield file
    if version:
        with path.open_input_file() as file:
            if file.metadata() != version:
                raise _create_replacement_error(path)


def _download_small_object(path: Location) -> Location:
    if isinstance(path, CachedRemotePath) and path.get_info().size <= REQUEST_BYTES:
        contents = path.read_bytes()
        if len(contents) != path.get_info().size:
            raise _create_replacement_error(path)
        path.cache.contents[path.key] = pa.py_buffer(contents)
    return path


def _create_replacement_error(path: RemotePath) -> InputError:
    return InputError(f"{escape_control_characters(path)} was replaced while it was read; repeat the command")
