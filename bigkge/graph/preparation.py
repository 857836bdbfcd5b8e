"""Atomic creation of a dataset from a source."""

import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bigkge.config.example_source import is_example_source
from bigkge.config.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from bigkge.errors import InputError
from bigkge.graph.comparison import describe_difference, is_same_dataset, list_candidate_options
from bigkge.graph.dataset import DEFAULT_WINDOW_SIZE, Dataset, get_lease_directory, is_dataset
from bigkge.graph.manifest import write_manifest
from bigkge.graph.preprocessing.builder import build_dataset
from bigkge.graph.source_signature import compute_source_hash, compute_source_signature, hash_source_in_background
from bigkge.readers.object_storage import cache_metadata
from bigkge.readers.sources import Source, normalize_source, open_source
from bigkge.readers.triple_source import TripleSource
from bigkge.utils.argument_checks import validate_path
from bigkge.utils.atomic_write import atomic_path, make_temporary_path
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.lease import acquire_lease
from bigkge.utils.locations import RemotePath


class SourceMismatchError(InputError):
    """The source is valid, but has other triples than the stored dataset."""


def is_prepared(source: Source, options: ReadOptions) -> bool:
    """Return whether `source` is a dataset already, in which case `options` must be the defaults."""
    if not isinstance(source, str | Path) or is_example_source(source) or not is_dataset(Path(source)):
        return False
    if options != DEFAULT_READ_OPTIONS:
        raise InputError(
            f"{source} is prepared already, so the input format flags do not apply to it: "
            f"omit {_format_given_flags(options)}"
        )
    return True


def reject_prepared_dataset(source: object) -> None:
    """Raise InputError if `source` is the path of a dataset, whose integer ids a reader would take for names."""
    if isinstance(source, str | Path) and is_prepared(normalize_source(source), DEFAULT_READ_OPTIONS):
        raise InputError(
            f"{escape_control_characters(source)} is a prepared dataset already; give it to `bigkge train --data`"
        )


def prepare(
    source: Source,
    out: Path,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    *,
    window: int = DEFAULT_WINDOW_SIZE,
    progress: Callable[[str], None] = lambda status: None,
) -> Dataset:
    """Create the dataset `out` atomically, from a file, a directory, a URL, a table or "example".

    If `out` is a dataset already, it is kept, and must contain the same triples. `window` is the number of training
    triples in a row group. `progress` receives status messages.
    """
    source = normalize_source(source)
    if isinstance(source, RemotePath):
        source = cache_metadata(source)  # one listing serves the signature and every pass
    reject_prepared_dataset(source)
    reject_prepared_dataset(options.exclude_pairs)
    output_path = validate_path(out, "out").resolve()
    if not is_dataset(output_path):
        _open_triple_source(source, options)  # an invalid source is rejected before any directory is created
        _check_output_path(output_path)
        with _lock_output_path(output_path, progress):
            if not is_dataset(output_path):
                with atomic_path(output_path) as staging_directory:
                    _write_dataset(source, staging_directory, options, window, progress)
                return Dataset(out)

    stored = Dataset(out)
    stored.verify_checksums()
    with _advise_on_stored_dataset(stored, options):
        is_up_to_date = stored.window_size == window and _is_source_unchanged(stored, source, options)
    # An up-to-date dataset is locked only to have the lease directory of a killed process removed.
    if not is_up_to_date or get_lease_directory(output_path).exists():
        with _lock_output_path(output_path, progress) as lease_directory, _advise_on_stored_dataset(stored, options):
            if not is_up_to_date:
                _check_same_source(stored, source, lease_directory, options, window, progress)
    return stored


def log_read_report(dataset: Dataset, log: Callable[[str], None]) -> None:
    """Log the rows of the source that are not used, and the notes on how it was read."""
    manifest = dataset.manifest
    for reason, count in manifest.dropped.items():
        log(f"Dropped {count:,} {reason}")
    for split, summary in manifest.splits.items():
        if summary.in_train_count:
            log(f"{summary.in_train_count:,} {split} triples are also in train, so they are not ranked")
    if manifest.weights:
        log(f"Weights: {manifest.weights.format_range()}")
    for note in manifest.notes:
        log(f"Note: {note}")


def _open_triple_source(source: Source, options: ReadOptions) -> TripleSource:
    opened_source = open_source(source)
    if options.holdout and len(opened_source.splits) > 1:
        raise InputError(
            f"--holdout makes valid and test splits, but the source has its own: {opened_source.splits[1]}; "
            "omit --holdout, or give only the train file"
        )
    return opened_source


def _write_dataset(
    source: Source, directory: Path, options: ReadOptions, window: int, progress: Callable[[str], None]
) -> None:
    opened_source = _open_triple_source(source, options)
    signature = compute_source_signature(source, options)
    directory.mkdir()
    with hash_source_in_background(source, options) as source_hash:
        manifest = build_dataset(opened_source, directory, options, window, signature, progress)
        manifest.source_hash = source_hash.result()
    write_manifest(manifest, directory)


def _check_same_source(
    stored: Dataset,
    source: Source,
    scratch_directory: Path,
    options: ReadOptions,
    window: int,
    progress: Callable[[str], None],
) -> None:
    """Rebuild the dataset in `scratch_directory`, and raise InputError unless it has the contents of `stored`."""
    candidates = list_candidate_options(stored, options)
    if not all(path.is_file() for path in open_source(source).paths):  # a pipe can be read only once
        candidates = candidates[:1]
    errors: list[InputError] = []
    for candidate in candidates:
        directory = make_temporary_path(scratch_directory / "rebuilt")
        try:
            _write_dataset(source, directory, candidate, window, progress)
            rebuilt = Dataset(directory)
            if is_same_dataset(stored, rebuilt, candidate):
                return
            difference = describe_difference(stored, rebuilt)
            errors.append(SourceMismatchError(f"{stored.path} contains a dataset of a different source ({difference})"))
        except InputError as error:
            errors.append(error)
        finally:
            shutil.rmtree(directory, ignore_errors=True)
    raise errors[0]


@contextmanager
def _advise_on_stored_dataset(stored: Dataset, options: ReadOptions) -> Iterator[None]:
    """Add to an error about the source how to proceed. `stored` may be a run's only copy, so it is never deleted."""
    try:
        yield
    except InputError as error:
        advice = f"To use the stored triples, give --data {shlex.quote(str(stored.path))}"
        if options != DEFAULT_READ_OPTIONS:
            advice += f" and omit {_format_given_flags(options)}"
        if isinstance(error, SourceMismatchError):
            advice += "; to use the source, choose another --out"
        raise InputError(f"{error}. {advice}") from None


def _format_given_flags(options: ReadOptions) -> str:
    flags = []
    for name, value in vars(options).items():
        if value != getattr(DEFAULT_READ_OPTIONS, name):
            prefix = "--no-" if value is False else "--"
            flags.append(prefix + name.replace("_", "-"))
    return ", ".join(flags)


def _is_source_unchanged(dataset: Dataset, source: Source, options: ReadOptions) -> bool:
    if dataset.manifest.source_signature == compute_source_signature(source, options):
        return True
    stored_hash = dataset.manifest.source_hash
    return stored_hash is not None and stored_hash == compute_source_hash(source, options)


@contextmanager
def _lock_output_path(output_path: Path, log: Callable[[str], None]) -> Iterator[Path]:
    """Hold the lease for building `output_path`. Yield the lease's directory, which is deleted on exit."""
    lease_directory = get_lease_directory(output_path)
    lease_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            lease = stack.enter_context(acquire_lease(lease_directory, log))
        except InputError, FileNotFoundError:  # an owner that finishes during the wait deletes the directory
            raise InputError(f"another process is preparing {output_path}") from None
        try:
            yield lease_directory
        finally:
            if lease.is_held():
                shutil.rmtree(lease_directory, ignore_errors=True)


def _check_output_path(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not a dataset; give a new or empty directory")
    if os.path.ismount(path):
        raise InputError(f"{path} is a mount point, which cannot be replaced atomically; give a directory inside it")
