from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigkge.errors import CorruptDataError, InputError
from bigkge.graph.dataset import DEFAULT_WINDOW_SIZE, Dataset, is_dataset, locate_window
from bigkge.graph.manifest import MANIFEST_FILE, encode_envelope

SMALL_SOURCE = {"train.tsv": "a\tr\tb\nb\tr\tc\nc\ts\ta\n", "valid.tsv": "a\ts\tc\n", "test.tsv": "b\ts\tc\t1\n"}


def read_all_files(path):
    dataset = Dataset(path)
    return {
        "train": dataset.read_training_triples(),
        "valid": dataset.read_triples("valid"),
        "test": dataset.read_labelled_triples("test"),
        "entities": dataset.entity_table(0, dataset.entity_count),
        "relations": dataset.relation_table,
    }


def list_files(directory):
    return [*directory.rglob("*.parquet"), directory / MANIFEST_FILE]


def test_windows_match_pyarrow_reader(prepare_source):
    ids = np.arange(2 * DEFAULT_WINDOW_SIZE + 5)
    source = pa.table({"head": ids, "relation": ids % 7, "tail": ids % 1000})
    dataset = prepare_source(source, window_size=DEFAULT_WINDOW_SIZE)
    with ThreadPoolExecutor(4) as executor:
        windows = list(executor.map(dataset.read_window, range(dataset.window_count)))
    assert [len(heads) for heads, _, _ in windows] == [DEFAULT_WINDOW_SIZE, DEFAULT_WINDOW_SIZE, 5]
    assert all(column.dtype == np.int32 and column.flags.carray for window in windows for column in window)
    expected = [column.to_numpy() for column in pq.read_table(dataset.path / "train").columns]
    np.testing.assert_array_equal(np.concatenate(windows, axis=1), expected)
    with pytest.raises(IndexError):
        dataset.read_window(3)


def test_entity_table_returns_requested_range(prepare_source, small_buffers):
    dataset = prepare_source("".join(f"e{index}\tr\te0\n" for index in range(33)))
    assert dataset.entities == 33
    rows = pq.read_table(dataset.path / "entities.parquet").to_pylist()
    for start, stop in [(0, 33), (0, 0), (5, 5), (10, 12), (11, 22), (30, 99), (33, 33)]:
        assert dataset.entity_table(start, stop).to_pylist() == rows[start:stop]


def test_bit_flip_in_any_byte_is_detected(prepare_source):
    directory = prepare_source(SMALL_SOURCE, window_size=2).path
    for path in list_files(directory):
        original = path.read_bytes()
        with path.open("r+b", buffering=0) as file:
            for offset, byte in enumerate(original):
                file.seek(offset)
                file.write(bytes([byte ^ (1 << offset % 8)]))
                with pytest.raises(CorruptDataError, match=path.name):
                    read_all_files(directory)
                file.seek(offset)
                file.write(bytes([byte]))
    assert len(read_all_files(directory)["train"]) == 3


def test_resized_or_missing_file_is_detected_on_opening(prepare_source):
    directory = prepare_source(SMALL_SOURCE).path
    for path in list_files(directory):
        original = path.read_bytes()
        for corrupt_bytes in (original[:-1], original + b" ", b"", None):
            if corrupt_bytes is None:
                path.unlink()
            else:
                path.write_bytes(corrupt_bytes)
            assert is_dataset(directory)
            with pytest.raises(CorruptDataError, match=path.name):
                Dataset(directory)
        path.write_bytes(original)


def test_newer_format_is_not_reported_as_corrupt(prepare_source):
    dataset = prepare_source(SMALL_SOURCE)
    (dataset.path / MANIFEST_FILE).write_bytes(encode_envelope(3, msgspec.json.encode({"other": "fields"})))
    with pytest.raises(InputError, match="format 3") as error:
        Dataset(dataset.path)
    assert not isinstance(error.value, CorruptDataError)


def test_directory_with_only_a_manifest_is_not_a_dataset(tmp_path):
    (tmp_path / MANIFEST_FILE).write_text("{}")
    with pytest.raises(InputError, match="is not a dataset"):
        Dataset(tmp_path)


def test_locate_window_beyond_32_bit_triple_counts():
    triple_count = 2**33 + 5
    window_size = DEFAULT_WINDOW_SIZE
    assert locate_window(2**16 - 1, window_size, triple_count) == ("train/part-01023.parquet", 63, window_size)
    assert locate_window(2**16, window_size, triple_count) == ("train/part-01024.parquet", 0, 5)
