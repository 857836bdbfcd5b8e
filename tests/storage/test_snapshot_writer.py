from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from bigkge.distributed.context import DistributedContext
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.storage.snapshot_writer import SnapshotContents, write_snapshot
from bigkge.utils.arrays import create_string_array, create_table
from tests.support.runs import CORRUPTIONS, read_directory_bytes

ENTITY_COUNT = 1500  # six chunks, of which the last is partial, in two tasks
EMBEDDINGS = np.arange(ENTITY_COUNT * 3, dtype=np.float32).reshape(ENTITY_COUNT, 3)


def create_contents(name_prefix="é"):
    names = create_string_array([f"{name_prefix}{index}" for index in range(ENTITY_COUNT)])
    vocabulary = create_table(name=names, degree=np.arange(ENTITY_COUNT))
    return SnapshotContents(
        attributes={"format_version": 1, "fingerprint": name_prefix},
        entity_count=ENTITY_COUNT,
        read_vocabulary=Mock(side_effect=lambda start, stop: vocabulary[start:stop]),
        read_entity_arrays=lambda rows: {"entity_embedding": EMBEDDINGS[rows.start : rows.stop]},
        relation_arrays={"relation": np.array(["r"], object)},
        relation_axes={},
    )


def count_encoded_names(previous_path, output_path, expected_files):
    """Write a snapshot, check its bytes, and return how many names were read from the vocabulary."""
    contents = create_contents()
    write_snapshot(DistributedContext(), output_path, contents, previous_path)
    assert read_directory_bytes(output_path) == expected_files
    return sum(stop - start for (start, stop), _ in contents.read_vocabulary.call_args_list)


@pytest.fixture
def snapshot_path(tmp_path):
    path = tmp_path / "first.zarr"
    write_snapshot(DistributedContext(), path, create_contents())
    return path


def test_names_are_copied_from_previous_snapshot(snapshot_path, tmp_path):
    assert count_encoded_names(snapshot_path, tmp_path / "second.zarr", read_directory_bytes(snapshot_path)) == 0


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
@pytest.mark.parametrize("file_name", ["entity/c.1", "entity_degree/c.5", "zarr.json"])
def test_corrupt_previous_snapshot_is_not_copied(snapshot_path, tmp_path, file_name, corrupt_file):
    expected_files = read_directory_bytes(snapshot_path)
    corrupt_file(snapshot_path / file_name)
    assert count_encoded_names(snapshot_path, tmp_path / "second.zarr", expected_files) > 0


def test_snapshot_of_another_dataset_is_not_copied(snapshot_path, tmp_path):
    other_path = tmp_path / "other.zarr"
    write_snapshot(DistributedContext(), other_path, create_contents(name_prefix="other"))
    expected_files = read_directory_bytes(snapshot_path)
    assert count_encoded_names(other_path, tmp_path / "second.zarr", expected_files) == ENTITY_COUNT


def test_failed_write_keeps_existing_snapshot(snapshot_path, tmp_path):
    def fail_after_first_task(rows):
        if rows.start:
            raise OSError(28, "No space left on device")
        return {"entity_embedding": -EMBEDDINGS[: rows.stop]}

    expected_files = read_directory_bytes(snapshot_path)
    contents = replace(create_contents(), read_entity_arrays=fail_after_first_task)
    with pytest.raises(OSError, match=r"cannot write .*first\.zarr: No space"):
        write_snapshot(DistributedContext(), snapshot_path, contents)
    assert list(tmp_path.iterdir()) == [snapshot_path]
    assert read_directory_bytes(snapshot_path) == expected_files


@pytest.mark.parametrize("rows", [range(0), range(3, 5), range(255, 513), range(256, 512), range(1400, ENTITY_COUNT)])
def test_written_rows_are_read_back_across_chunks(snapshot_path, rows):
    snapshot = Snapshot(snapshot_path)
    expected_names = [f"é{index}" for index in rows]
    assert snapshot.read_array("entity", rows).tolist() == expected_names
    assert [snapshot.arrays["entity"].read_string(row) for row in rows[::50]] == expected_names[::50]
    np.testing.assert_array_equal(snapshot.read_array("entity_embedding", rows), EMBEDDINGS[rows.start : rows.stop])
    shuffled_ids = np.random.default_rng(0).permutation(np.arange(rows.start, rows.stop))
    gathered_rows = snapshot.arrays["entity_embedding"].gather_rows(shuffled_ids)
    np.testing.assert_array_equal(gathered_rows, EMBEDDINGS[shuffled_ids])
