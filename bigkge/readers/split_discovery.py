"""Finding the files of each split in a directory or an archive."""

from typing import NamedTuple

from bigkge.errors import InputError
from bigkge.readers.archives import ArchivePath, mount_archive
from bigkge.readers.arrow import is_parquet
from bigkge.readers.file_listing import list_data_entries, list_files_recursively, list_visible_entries
from bigkge.readers.libkge import is_libkge
from bigkge.readers.openke import is_openke
from bigkge.readers.split_names import SplitName, find_resembled_split, has_data_suffix, parse_split_name
from bigkge.readers.table_formats import is_delta_table, reject_unsupported_table
from bigkge.readers.text_blocks import strip_compression_suffix
from bigkge.utils.formatting import escape_control_characters, format_list
from bigkge.utils.locations import Location, RemotePath

SPLITS = ("train", "valid", "test")
MAX_SEARCH_DEPTH = 3  # as in repository/data/configuration/train

SplitNames = dict[Location, SplitName]


class SplitLayout(NamedTuple):
    entries_by_split: dict[str, list[Location]]  # files or directories; train is first
    ignored_entries: list[Location]


def find_splits(path: Location) -> SplitLayout:
    """Return the entries of each split. A file is one training split."""
    directory = mount_archive(path)
    if not directory.is_dir():
        return SplitLayout({"train": [path]}, [])
    reject_unsupported_table(directory)
    if (directory / "dataset.json").is_file() and (directory / "entities.parquet").is_file():
        advice = "; to train on it, copy it to a file system" if isinstance(directory, RemotePath) else ""
        raise InputError(
            f"{escape_control_characters(directory)} is a prepared dataset, which holds ids and not names{advice}"
        )
    entries = list_visible_entries(directory)
    split_names = _parse_split_names(directory)
    if _has_train_split(split_names):
        return _create_layout(directory, split_names)
    data_entries = list_data_entries(directory)
    has_single_file = len(data_entries) == 1 and not data_entries[0].is_dir() and not is_delta_table(directory)
    # test.tsv.zip is one file, but a directory that holds only test.tsv lacks its train split.
    if has_single_file and (isinstance(directory, ArchivePath) or not split_names):
        return SplitLayout({"train": data_entries}, [entry for entry in entries if entry not in data_entries])
    if not split_names:
        subdirectory = _select_subdirectory(directory)
        if subdirectory:
            layout = find_splits(subdirectory)
            other_entries = [entry for entry in entries if entry != subdirectory]
            _reject_unread_parts(directory, other_entries, layout)
            return SplitLayout(layout.entries_by_split, other_entries + layout.ignored_entries)
        if _is_parquet_directory(directory):
            return SplitLayout({"train": [directory]}, [entry for entry in entries if entry not in data_entries])
    contents = f"it contains {_format_names(entries)}" if entries else "it is empty"
    raise InputError(
        f"{escape_control_characters(directory)} has no train file, such as train.txt, "
        f"and is not a Parquet directory; {contents}"
    )


def _parse_split_names(directory: Location) -> SplitNames:
    entries = list_data_entries(directory)
    split_names = {entry: name for entry in entries if (name := parse_split_name(entry))}
    # `relation=has_test` is a value of a column if another value is no split's name.
    column_names = {_get_partition_key(entry) for entry in entries if entry not in split_names} - {None, "split"}
    split_names = {entry: name for entry, name in split_names.items() if _get_partition_key(entry) not in column_names}
    if any(map(is_openke, split_names)):
        # Beside OpenKE's files, train.txt repeats the triples, in a column order that differs between copies.
        return {entry: name for entry, name in split_names.items() if is_openke(entry)}
    # LibKGE writes its files beside the text files that they encode.
    libkge_names = {entry: name for entry, name in split_names.items() if is_libkge(entry)}
    other_names = {entry: name for entry, name in split_names.items() if not is_libkge(entry)}
    other_splits = {name.split for name in other_names.values() if not name.is_fallback}
    if _has_train_split(libkge_names) and any(name.split not in other_splits for name in libkge_names.values()):
        return libkge_names
    primary_shards = {(name.split, name.shard_number) for name in other_names.values() if not name.is_fallback}
    copied_shards = primary_shards | {(split, None) for split in other_splits}
    return {
        entry: name
        for entry, name in other_names.items()
        if not name.is_fallback or (name.split, name.shard_number) not in copied_shards
    }


def _get_partition_key(entry: Location) -> str | None:
    key, equals_sign, _ = entry.name.partition("=")
    return key if equals_sign else None


def _has_train_split(split_names: SplitNames) -> bool:
    return any(name.split == "train" for name in split_names.values())


def _create_layout(directory: Location, split_names: SplitNames) -> SplitLayout:
    entries_by_split = {}
    for split in SPLITS:
        names = {entry: name for entry, name in split_names.items() if name.split == split}
        if names:
            _validate_shards(directory, split, names)
            entries_by_split[split] = list(names)
    layout = SplitLayout(
        entries_by_split, [entry for entry in list_visible_entries(directory) if entry not in split_names]
    )
    _reject_unread_parts(directory, layout.ignored_entries, layout)
    return layout


def _validate_shards(directory: Location, split: str, names: SplitNames) -> None:
    """Several entries are one split only if they are different shards of the same name, and none is missing."""
    numbers = [name.shard_number for name in names.values()]
    if None in numbers:
        # train.txt is the first part of train2.txt, but it may be the whole of train1.txt or train_50.txt.
        are_shards = set(numbers) == {None, *range(2, len(numbers) + 1)}
    else:
        are_shards = len(set(numbers)) == len(numbers)
    location = escape_control_characters(directory)
    if not are_shards or len({name.base_name for name in names.values()}) > 1:
        raise InputError(
            f"{location}: {_format_names(list(names))} could each be the {split} split; keep only one of them in the "
            f"directory, or move them into a subdirectory named {split} to read them all"
        )
    for name in names.values():
        if name.shard_count not in (None, len(names)):
            raise InputError(
                f"{location}: the {split} split has {name.shard_count} shards, but the directory holds {len(names)}; "
                f"give exactly that set of shards, or move the files into a subdirectory named {split} to read them"
            )


def _reject_unread_parts(directory: Location, ignored_entries: list[Location], layout: SplitLayout) -> None:
    """Reject an entry that could be part of a split, unless it is a known copy of one."""
    for entry in ignored_entries:
        split = find_resembled_split(entry)
        if split is None or _is_copy(entry, layout.entries_by_split.get(split, [])):
            continue
        # An output directory, such as test_run, also holds other kinds of file.
        files = list_data_entries(entry) if entry.is_dir() else [entry]
        if files and all(not path.is_dir() and has_data_suffix(path) for path in files):
            raise InputError(
                f"{escape_control_characters(directory)}: {_format_names([entry])} could be part of the {split} split; "
                f"to read it, move it and the split's other files into a subdirectory named {split}, "
                "and to skip it, start its name with an underscore"
            )


def _is_copy(entry: Location, split_entries: list[Location]) -> bool:
    """Return whether `entry` is the same split in ids, in names or in an archive."""
    name = parse_split_name(entry)
    if name is None or not split_entries:
        return False
    has_id_format = any(is_openke(path) or is_libkge(path) for path in (entry, *split_entries))
    base_names = {strip_compression_suffix(path).name.partition(".")[0] for path in split_entries}
    is_archived_copy = strip_compression_suffix(entry).name.partition(".")[0] in base_names or not name.shard_number
    return (has_id_format and name.shard_number is None) or (name.is_fallback and is_archived_copy)


def _select_subdirectory(directory: Location) -> Location | None:
    """Return the subdirectory that holds the splits, as `data` does in a Hugging Face repository."""
    if is_delta_table(directory):
        return None
    data_entries = list_data_entries(directory)
    subdirectories = [entry for entry in data_entries if entry.is_dir()]
    if len(data_entries) == 1 and subdirectories and _get_partition_key(subdirectories[0]) is None:
        return subdirectories[0]
    candidates = [entry for entry in subdirectories if _contains_train_split(entry, MAX_SEARCH_DEPTH)]
    if len(candidates) > 1:
        raise InputError(
            f"{escape_control_characters(directory)}: {_format_names(candidates)} each hold a train split; "
            "give one of these directories"
        )
    return candidates[0] if candidates else None


def _contains_train_split(directory: Location, depth: int) -> bool:
    if _has_train_split(_parse_split_names(directory)):
        return True
    subdirectories = (entry for entry in list_data_entries(directory) if entry.is_dir())
    return depth > 1 and any(_contains_train_split(entry, depth - 1) for entry in subdirectories)


def _is_parquet_directory(directory: Location) -> bool:
    paths = list_files_recursively(directory)
    return bool(paths) and all(is_parquet(path) and not parse_split_name(path) for path in paths)


def _format_names(entries: list[Location]) -> str:
    return format_list([entry.name for entry in entries])
