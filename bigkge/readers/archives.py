"""Opening a file, an object or a member of a zip archive, which is a read-only directory.

Members are streamed, and their names are never used to create files.
"""

import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from compression.zstd import ZstdError
from contextlib import contextmanager
from io import BufferedReader
from os import PathLike
from pathlib import Path, PurePath
from typing import IO, Self, cast

from bigkge.errors import InputError
from bigkge.readers.object_storage import ObjectReader, open_object, open_unchanging_object
from bigkge.readers.unsupported_formats import ZIP_MAGIC, reject_unsupported_archive
from bigkge.utils.formatting import escape_control_characters, quote_value
from bigkge.utils.locations import Location, RemotePath

# zipfile raises RuntimeError for an encrypted member, and for an unknown compression method.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, ZstdError, EOFError, RuntimeError, UnicodeError)


class ArchiveIndex:
    """The files and directories of the archive at `location`, keyed by `location / member name` as a `Path`."""

    def __init__(self, location: Location) -> None:
        self.location = location
        if isinstance(location, RemotePath):
            self.zip_file = zipfile.ZipFile(BufferedReader(ObjectReader(location, open_object(location))))
        else:
            self.zip_file = zipfile.ZipFile(location)
        path = Path(str(location))
        self.member_by_path: dict[Path, zipfile.ZipInfo] = {}
        self.names_by_directory: dict[Path, set[str]] = defaultdict(set, {path: set()})
        for member in self.zip_file.infolist():
            member_name = member.filename.replace("\\", "/")
            if member_name.endswith("/"):
                continue
            member_path = path
            for part in member_name.split("/"):
                if part not in ("", ".", ".."):
                    self.names_by_directory[member_path].add(part)
                    member_path /= part
            if member_path in self.member_by_path:
                raise InputError(f"{escape_control_characters(path)} has two members named {quote_value(member_name)}")
            self.member_by_path[member_path] = member


class ArchivePath(Path):
    """A path inside an archive, such as `graph.zip/graph/train.txt`. Open it with `open_binary`."""

    def __init__(self, *segments: str | PathLike[str], index: ArchiveIndex) -> None:
        super().__init__(*segments)
        self.index = index

    def with_segments(self, *segments: str | PathLike[str]) -> Self:
        return type(self)(*segments, index=self.index)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self in self.index.member_by_path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self in self.index.names_by_directory

    def iterdir(self) -> Generator[Self]:
        for name in self.index.names_by_directory.get(self, ()):
            yield self / name


def mount_archive(path: Location) -> Location:
    """Return the root directory of `path` if it is a zip archive outside any other, and otherwise `path`."""
    # Probing every object of a listing would take two requests for each.
    is_other_object = isinstance(path, RemotePath) and path.suffix.lower() != ".zip"
    if isinstance(path, ArchivePath) or is_other_object or not has_prefix(path, ZIP_MAGIC):
        return path
    with _translate_zip_errors(path):
        index = ArchiveIndex(path)
    reject_unsupported_archive(path, index.zip_file.namelist())
    return ArchivePath(str(path), index=index)


def get_stored_path(path: Location) -> Location:
    """Return the archive that contains `path`, or else `path`."""
    return path.index.location if isinstance(path, ArchivePath) else path


def get_relative_path(path: Location, root: Location) -> PurePath:
    """Like `Path.relative_to`, also for an object and for a member of a remote archive."""
    return PurePath(str(path)).relative_to(str(root))


def has_prefix(path: Location, prefix: bytes) -> bool:
    return read_prefix(path, len(prefix)) == prefix


def read_prefix(path: Location, byte_count: int) -> bytes:
    """Return the first bytes of a regular file, and none of anything else, since a pipe can be read only once."""
    if not path.is_file():
        return b""
    if isinstance(path, RemotePath):
        with open_object(path) as object_file, path.describe_errors("read"):
            return object_file.read(byte_count)
    with open_binary(path) as file:
        return file.read(byte_count)


@contextmanager
def open_binary(path: Location) -> Iterator[BufferedReader]:
    if isinstance(path, ArchivePath):
        with _translate_zip_errors(path), path.index.zip_file.open(path.index.member_by_path[path]) as member_file:
            yield cast(BufferedReader, member_file)
    elif isinstance(path, RemotePath):
        with open_unchanging_object(path) as object_file, BufferedReader(ObjectReader(path, object_file)) as reader:
            yield cast(BufferedReader, reader)
    else:
        with path.open("rb") as file:
            yield file


@contextmanager
def open_seekable(path: Location) -> Iterator[Path | IO[bytes]]:
    """Yield a source for pyarrow. A member is copied, since each backward seek would decompress it again."""
    if isinstance(path, RemotePath):
        with open_unchanging_object(path) as object_file:
            yield object_file
    elif isinstance(path, ArchivePath):
        with tempfile.TemporaryFile() as temporary_file:
            with open_binary(path) as member_file:
                shutil.copyfileobj(member_file, temporary_file)
            yield temporary_file
    else:
        yield path


@contextmanager
def _translate_zip_errors(path: Location) -> Iterator[None]:
    try:
        yield
    except ZIP_ERRORS as error:
        cause = escape_control_characters(error)
        raise InputError(f"{escape_control_characters(path)} cannot be read as zip: {cause}") from None
