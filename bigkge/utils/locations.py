"""Local paths and URLs of object storage. pyarrow is imported at the first access to a bucket."""

import re
from collections.abc import Buffer, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.error import URLError

lazy import pyarrow as pa
lazy import pyarrow.fs as arrow_fs

from bigkge.errors import InputError
from bigkge.utils.argument_checks import validate_path
from bigkge.utils.formatting import escape_control_characters, redact_credentials

type Location = Path | RemotePath

MAX_PENDING_UPLOAD_BYTES = 160 << 20  # Arrow copies each part, and sends the parts concurrently
# A secret key may contain a slash, and an object's key may contain `@`.
REMOTE_URL_PATTERN = re.compile(
    r"(?P<scheme>s3|gs)://(?:(?P<user>[^/:@]*)(?::(?P<secret>[^@]*))?@)?"
    r"(?P<bucket>[\w.-]+)(?:/(?P<key>[^?]*))?(?:\?(?P<query>.*))?",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class Bucket:
    """A bucket, with the credentials and options that its URL gave. Neither is printed or compared."""

    scheme: str
    name: str
    user_info: str = field(repr=False, compare=False)  # empty, or ends in `@`
    query: str = field(repr=False, compare=False)

    @cached_property
    def file_system(self) -> arrow_fs.FileSystem:
        # With allow_delayed_open, a small object takes one request instead of a multipart upload's three.
        default_options = ["allow_delayed_open=true"] if self.scheme == "s3" else []
        query = "&".join(filter(None, [*default_options, self.query]))
        try:
            file_system, _ = arrow_fs.FileSystem.from_uri(f"{self.scheme}://{self.user_info}{self.name}?{query}")
        except pa.ArrowInvalid:  # its message may quote the credentials
            raise InputError(
                f"pyarrow rejects the URL of {self.scheme}://{self.name}: "
                "check its options after `?`, and percent-encode its credentials"
            ) from None
        return file_system

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        """Omit the file system, which would be pickled with the credentials of the environment."""
        return Bucket, (self.scheme, self.name, self.user_info, self.query)


@dataclass(frozen=True, repr=False)
class RemotePath:
    """An object or a prefix in a bucket, with a subset of the interface of `Path`. Its text has no credentials."""

    bucket: Bucket
    key: PurePosixPath

    def __str__(self) -> str:
        return f"{self.bucket.scheme}://{self.object_path}"

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str | PurePosixPath) -> RemotePath:
        return replace(self, key=self.key / name)

    @property
    def file_system(self) -> arrow_fs.FileSystem:
        return self.bucket.file_system

    @property
    def object_path(self) -> str:
        """The path within `file_system`: the bucket's name, then the key."""
        return str(self.bucket.name / self.key)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> RemotePath:
        return replace(self, key=self.key.parent)

    def with_name(self, name: str) -> RemotePath:
        return self.parent / name

    def absolute(self) -> RemotePath:
        return self

    def resolve(self) -> RemotePath:
        return self

    def get_info(self) -> arrow_fs.FileInfo:
        with self.describe_errors("access"):
            return self.file_system.get_file_info(self.object_path)

    def exists(self) -> bool:
        return self.get_info().type != arrow_fs.FileType.NotFound

    def is_file(self) -> bool:
        return self.get_info().is_file

    def is_dir(self) -> bool:
        return self.get_info().type == arrow_fs.FileType.Directory

    def iterdir(self) -> Iterator[RemotePath]:
        return iter(self._list_entries(recursive=False))

    def list_files(self) -> dict[RemotePath, arrow_fs.FileInfo]:
        """Return every object below this prefix, at any depth, sorted by key."""
        return {path: info for path, info in self._list_entries(recursive=True).items() if info.is_file}

    def open_input_file(self) -> pa.NativeFile:
        with self.describe_errors("read"):
            return self.file_system.open_input_file(self.object_path)

    def read_bytes(self) -> bytes:
        with self.open_input_file() as file, self.describe_errors("read"):
            return file.read()

    def write_bytes(self, data: Buffer) -> None:
        """Create or replace the object. It becomes visible only when it is complete."""
        # Arrow cannot abort a stream: it commits what was written. KeyboardInterrupt is never raised in another thread.
        with self.describe_errors("write"), ThreadPoolExecutor(1) as executor:
            executor.submit(self._write_object, pa.py_buffer(data)).result()

    def upload_file(self, source_path: Path) -> None:
        """Like `write_bytes`. `pyarrow.fs.copy_files` would not report a part that fails."""
        with pa.memory_map(str(source_path)) as file:
            self.write_bytes(file.read_buffer())

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.is_file():
            with self.describe_errors("delete"):
                self.file_system.delete_file(self.object_path)

    @contextmanager
    def describe_errors(self, verb: str) -> Iterator[None]:
        """Add this URL to the errors of the file system."""
        url = escape_control_characters(self)
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(f"{url} does not exist") from None
        except OSError as error:
            raise OSError(f"cannot {verb} {url}: {escape_control_characters(error)}") from None

    def _write_object(self, data: pa.Buffer) -> None:
        with self.file_system.open_output_stream(self.object_path, compression=None) as stream:
            for start in range(0, data.size, MAX_PENDING_UPLOAD_BYTES):
                if start:
                    stream.flush()
                stream.write(data[start : start + MAX_PENDING_UPLOAD_BYTES])

    def _list_entries(self, recursive: bool) -> dict[RemotePath, arrow_fs.FileInfo]:
        selector = arrow_fs.FileSelector(self.object_path, allow_not_found=True, recursive=recursive)
        with self.describe_errors("list"):
            infos = sorted(self.file_system.get_file_info(selector), key=lambda info: info.path)
        return {self / PurePosixPath(info.path).relative_to(self.object_path): info for info in infos}


def validate_location(value: Any, name: str) -> Location:
    """Return a path, or an s3://, gs:// or file:// URL, as a location. `name` is the parameter, for error messages."""
    if isinstance(value, RemotePath):
        return value
    scheme, separator, _ = str(value).partition("://")
    if not separator or not re.fullmatch(r"[\w+.-]+", scheme):
        return validate_path(value, name)
    match = REMOTE_URL_PATTERN.fullmatch(str(value))
    if match:
        return _create_remote_path(match)
    if scheme.lower() == "file":
        try:
            return validate_path(Path.from_uri(str(value)), name)
        except ValueError, URLError:
            pass
    raise InputError(
        f"{name} {escape_control_characters(redact_credentials(str(value)))} is a URL that bigkge cannot open: "
        "give s3://BUCKET/KEY, gs://BUCKET/KEY, file:///PATH or a local path"
    )


def validate_optional_location(value: Any, name: str) -> Location | None:
    return None if value is None else validate_location(value, name)


def _create_remote_path(match: re.Match[str]) -> RemotePath:
    """The key is literal, as in the providers' own tools: it is not percent-decoded."""
    credentials = [part.replace("/", "%2F") for part in match.group("user", "secret") if part is not None]
    user_info = ":".join(credentials) + "@" if credentials else ""
    bucket = Bucket(match["scheme"].lower(), match["bucket"], user_info, match["query"] or "")
    return RemotePath(bucket, PurePosixPath((match["key"] or "").lstrip("/")))
