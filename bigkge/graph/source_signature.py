"""Detecting that a source is unchanged since a dataset was prepared from it.

The signature is cheap, but changes when a file is merely touched or moved. The hash reads the files.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import xxhash

from bigkge.config.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from bigkge.readers.sources import Source, open_source

HASH_BLOCK_BYTES = 1 << 20
POSITIONAL_OPTIONS = ("columns", "separator", "encoding", "strip", "holdout", "holdout_seed", "exclude_pairs")


def compute_source_signature(source: Source, options: ReadOptions = DEFAULT_READ_OPTIONS) -> str:
    """Hash `options` and the paths, sizes and modification times of the input files, or the contents of a table."""
    signatures = [open_source(item).compute_signature() for item in _list_inputs(source, options)]
    return xxhash.xxh3_128_hexdigest(ascii((signatures, _encode_options(options))).encode())


def compute_source_hash(source: Source, options: ReadOptions, cancelled: threading.Event | None = None) -> str | None:
    """Hash `options` and the relative paths and contents of the input files.

    Return None if an input is a table, whose signature covers its contents already, a pipe, which can be read only
    once, or in a bucket, from which it would be downloaded twice, or if `cancelled` is set.
    """
    file_hashes = []
    for item in _list_inputs(source, options):
        if not isinstance(item, str | Path):
            return None
        paths = [path for path in open_source(item).paths if isinstance(path, Path)]
        if not paths or not all(path.is_file() for path in paths):
            return None
        # A file's path determines its split, its format and the values of its partition columns.
        root = Path(item) if Path(item).is_dir() else Path(item).parent
        file_hashes.append([(str(path.relative_to(root)), _hash_file(path, cancelled)) for path in paths])
    if cancelled and cancelled.is_set():
        return None
    option_values = _encode_options(replace(options, exclude_pairs=None))
    return xxhash.xxh3_128_hexdigest(ascii((file_hashes, option_values)).encode())


@contextmanager
def hash_source_in_background(source: Source, options: ReadOptions) -> Iterator[Future[str | None]]:
    """Run `compute_source_hash` on its own thread. Leaving the context cancels it."""
    cancelled = threading.Event()
    with ThreadPoolExecutor(1, "bigkge-source-hash") as executor:
        try:
            yield executor.submit(compute_source_hash, source, options, cancelled)
        finally:
            cancelled.set()


def _encode_options(options: ReadOptions) -> tuple[object, ...]:
    """Return the values to hash. They identify the flags that were given, and not what the defaults mean.

    Datasets store the hashes, so a command must keep its values in every release. Therefore an option that is not in
    POSITIONAL_OPTIONS is included only if it was given, and so is --no-strip, since False means "no --strip".
    """
    values = vars(options)  # `asdict` would expand a URL into fields that include its credentials
    positional_values = vars(replace(options, strip=bool(options.strip)))
    given_values = {
        name: value
        for name, value in sorted(values.items())
        if name not in POSITIONAL_OPTIONS and value != getattr(DEFAULT_READ_OPTIONS, name)
    }
    if options.strip is False:
        given_values["strip"] = False
    return (*(positional_values[name] for name in POSITIONAL_OPTIONS), *given_values.items())


def _list_inputs(source: Source, options: ReadOptions) -> list[Source]:
    return [source] if options.exclude_pairs is None else [source, options.exclude_pairs]


def _hash_file(path: Path, cancelled: threading.Event | None) -> str:
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(HASH_BLOCK_BYTES))
    with path.open("rb", buffering=0) as file:
        while not (cancelled and cancelled.is_set()) and (byte_count := file.readinto(buffer)):
            digest.update(buffer[:byte_count])
    return digest.hexdigest()
