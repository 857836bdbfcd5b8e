import itertools

import numpy as np
import pytest

from bigkge.config.read_options import ReadOptions
from bigkge.graph.preparation import prepare


@pytest.fixture
def fresh(tmp_path):
    """Makes a new, empty folder at each call, so that one test can hold many examples."""
    numbers = itertools.count()

    def make():
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        return folder

    return make


@pytest.fixture
def prepared(fresh):
    """Prepares a path or a table; text, saved as `name`; or a folder, given as {file name: text}."""

    def make(source, name="graph.txt", window=64, **options):
        folder = fresh()
        if isinstance(source, str | bytes | dict):
            files = source if isinstance(source, dict) else {name: source}
            for file, text in files.items():
                path = folder / "source" / file
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(text.encode() if isinstance(text, str) else text)
            source = folder / "source" if isinstance(source, dict) else path
        try:
            return prepare(source, folder / "dataset", ReadOptions(**options), window=window)
        except Exception:
            assert {entry.name for entry in folder.iterdir()} <= {"source"}, "a refusal left something behind"
            raise

    return make


@pytest.fixture
def named():
    """Gives the sorted triples of a dataset's split, by name."""

    def read(dataset, split="train"):
        if split == "train":
            rows = np.concatenate([np.stack(dataset.read_window(index), 1) for index in range(dataset.windows)])
        else:
            rows = dataset.triples(split)
        entities = dataset.entity_table(0, dataset.entities)["name"].to_pylist()
        relations = dataset.relation_table["name"].to_pylist()
        return sorted((entities[head], relations[relation], entities[tail]) for head, relation, tail in rows)

    return read


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Every buffer holds a few rows, so that a small graph crosses all the boundaries that a large one does."""
    monkeypatch.setattr("bigkge.readers.text_blocks.CHUNK_BYTES", 61)
    monkeypatch.setattr("bigkge.readers.text_blocks.BLOCK_BYTES", 400)
    monkeypatch.setattr("bigkge.readers.arrow.BATCH_ROWS", 17)
    monkeypatch.setattr("bigkge.graph.preprocessing.spill_file.GROUP_ITEMS", 23)
    monkeypatch.setattr("bigkge.graph.preprocessing.dataset_writer.COUNTED_AT_ONCE", 50)
    monkeypatch.setattr("bigkge.graph.dataset.GROUP_ROWS", 11)
    monkeypatch.setattr("bigkge.graph.dataset.PART_WINDOWS", 3)
