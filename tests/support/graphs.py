"""Small graphs as prepared datasets, fixtures for preparing sources, and brute-force ranks."""

import itertools

import numpy as np
import pytest

from bigkge.config.read_options import ReadOptions
from bigkge.graph.preparation import prepare


def write_source(directory, **splits):
    """Write each split's integer (head, relation, tail) triples as names, and return `directory`."""
    directory.mkdir(parents=True)
    for split, triples in splits.items():
        lines = [f"e{head}\tr{relation}\te{tail}\n" for head, relation, tail in triples]
        (directory / f"{split}.txt").write_text("".join(lines))
    return directory


def create_dataset(directory, window_size=500, **splits):
    source = write_source(directory / "source", **splits)
    return prepare(source, directory / "dataset", window=window_size)


def split_triples(triples, held_out_count):
    """Shuffle the distinct triples into splits. Valid and test get `held_out_count` triples each."""
    triples = np.random.default_rng(0).permutation(np.unique(triples, axis=0))
    valid, test, train = np.split(triples, [held_out_count, 2 * held_out_count])
    return {"train": train, "valid": valid, "test": test}


def generate_random_triples(triple_count, entity_count, relation_count):
    return np.random.default_rng(0).integers([entity_count, relation_count, entity_count], size=(triple_count, 3))


def generate_grid_triples(side_length):
    """Each relation is a fixed offset on a square grid, so a translational model can learn them all."""
    offsets = [(0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (2, 1)]
    return [
        (row * side_length + column, relation, (row + row_offset) * side_length + column + column_offset)
        for relation, (row_offset, column_offset) in enumerate(offsets)
        for row in range(side_length - row_offset)
        for column in range(side_length - column_offset)
    ]


def read_named_triples(dataset, split="train"):
    """Return the triples of a split as sorted tuples of names."""
    triples = dataset.read_training_triples() if split == "train" else dataset.read_triples(split)
    return sorted(decode_triples(dataset, triples))


def read_weight_by_triple(dataset):
    """Return the weight of each training triple, keyed by its names."""
    weights = np.concatenate([dataset.read_window_weights(index) for index in range(dataset.window_count)])
    return dict(zip(decode_triples(dataset, dataset.read_training_triples()), weights.tolist(), strict=True))


def decode_triples(dataset, triples):
    entity_names = dataset.entity_table(0, dataset.entity_count)["name"].to_pylist()
    relation_names = dataset.relation_table["name"].to_pylist()
    return [(entity_names[head], relation_names[relation], entity_names[tail]) for head, relation, tail in triples]


def compute_rank(scores, target, excluded_ids):
    """Return the rank of `target` among the other entities that are not excluded. A tie counts as one half."""
    candidate_scores = np.delete(scores, [target, *excluded_ids])
    return 1 + (candidate_scores > scores[target]).sum() + (candidate_scores == scores[target]).sum() / 2


def compute_brute_force_ranks(score, entity_count, triples, known_triples):
    """Return raw and filtered ranks, each (n, 2) for head and tail. `score(heads, relation, tails)` must broadcast."""
    raw_ranks = np.zeros((len(triples), 2))
    filtered_ranks = np.zeros((len(triples), 2))
    all_entities = np.arange(entity_count)
    for index, (head, relation, tail) in enumerate(triples):
        known_heads, _, known_tails = known_triples[known_triples[:, 1] == relation].T
        head_scores = score(all_entities, relation, [tail])
        tail_scores = score([head], relation, all_entities)
        raw_ranks[index, 0] = compute_rank(head_scores, head, [])
        raw_ranks[index, 1] = compute_rank(tail_scores, tail, [])
        filtered_ranks[index, 0] = compute_rank(head_scores, head, known_heads[known_tails == tail])
        filtered_ranks[index, 1] = compute_rank(tail_scores, tail, known_tails[known_heads == head])
    return raw_ranks, filtered_ranks


@pytest.fixture
def create_directory(tmp_path):
    """A function that creates a new empty directory at each call, for tests with many examples."""
    indices = itertools.count()

    def create_next_directory():
        directory = tmp_path / str(next(indices))
        directory.mkdir()
        return directory

    return create_next_directory


@pytest.fixture
def prepare_source(create_directory):
    """A function that prepares a path, a table, the contents of a file `name`, or a directory as {name: contents}."""

    def write_files(directory, contents_by_name):
        for name, contents in contents_by_name.items():
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return directory

    def write_and_prepare(source, name="graph.txt", window_size=64, **options):
        directory = create_directory()
        if isinstance(source, dict):
            source = write_files(directory / "source", source)
        elif isinstance(source, str | bytes):
            source = write_files(directory / "source", {name: source}) / name
        try:
            return prepare(source, directory / "dataset", ReadOptions(**options), window=window_size)
        except Exception:
            assert {entry.name for entry in directory.iterdir()} <= {"source"}, "a failed prepare left files behind"
            raise

    return write_and_prepare


@pytest.fixture
def small_buffers(monkeypatch):
    """Shrink every buffer to a few rows, so that a small graph crosses the same boundaries as a large one."""
    monkeypatch.setattr("bigkge.readers.text_blocks.CHUNK_BYTES", 61)
    monkeypatch.setattr("bigkge.readers.text_blocks.BLOCK_BYTES", 400)
    monkeypatch.setattr("bigkge.readers.arrow.BATCH_ROWS", 17)
    monkeypatch.setattr("bigkge.graph.preprocessing.spill_file.ITEMS_PER_GROUP", 23)
    monkeypatch.setattr("bigkge.graph.preprocessing.dataset_writer.STATISTICS_BATCH_SIZE", 50)
    monkeypatch.setattr("bigkge.graph.dataset.ROWS_PER_GROUP", 11)
    monkeypatch.setattr("bigkge.graph.dataset.WINDOWS_PER_FILE", 3)
