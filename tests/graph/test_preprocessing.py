import random
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.graph.manifest import SplitSummary
from bigkge.graph.preparation import prepare
from bigkge.graph.preprocessing.merge import merge_datasets
from bigkge.graph.preprocessing.statistics import GraphStatistics
from bigkge.readers.example import generate_example_splits
from bigkge.utils.arrays import create_string_array, create_table
from bigkge.utils.hashing import hash_names, hash_triples
from tests.support.graphs import read_named_triples


def format_tsv(triples):
    return "".join("\t".join(triple) + "\n" for triple in triples)


def format_splits(**splits):
    return {f"{split}.tsv": format_tsv(triples) for split, triples in splits.items()}


def generate_named_triples(seed, triple_count, entity_count=40, relation_count=5):
    draw_id = random.Random(seed).randrange
    return [
        (f"e{draw_id(entity_count)}", f"r{draw_id(relation_count)}", f"e{draw_id(entity_count)}")
        for _ in range(triple_count)
    ]


def assert_matches_reference(dataset, train, test):
    """Compare the dataset's triples and statistics with a plain Python computation."""
    distinct_train = set(train)
    assert read_named_triples(dataset) == sorted(distinct_train)
    assert read_named_triples(dataset, "test") == sorted(triple for triple in test if triple not in distinct_train)

    degrees = Counter(name for head, _, tail in distinct_train for name in (head, tail))
    entity_names = {name for head, _, tail in train + test for name in (head, tail)}
    entity_rows = dataset.entity_table(0, dataset.entity_count).to_pylist()
    actual_degrees = sorted((row["name"], row["degree"]) for row in entity_rows)
    assert actual_degrees == sorted((name, degrees[name]) for name in entity_names)
    highest_degrees = sorted((row["degree"] for row in entity_rows), reverse=True)[:5]
    assert [degree for _, degree in dataset.manifest.hubs] == highest_degrees

    for row in dataset.relation_table.to_pylist():
        pairs = [(head, tail) for head, relation, tail in distinct_train if relation == row["name"]]
        tph = len(pairs) / len({head for head, _ in pairs}) if pairs else 1
        hpt = len(pairs) / len({tail for _, tail in pairs}) if pairs else 1
        assert (row["count"], row["tph"], row["hpt"]) == (len(pairs), tph, hpt)
        assert row["head_probability"] == tph / (tph + hpt)
        assert row["category"] == f"{'n' if hpt >= 1.5 else 1}-to-{'n' if tph >= 1.5 else 1}"


@given(
    seed=st.integers(0, 999),
    triple_count=st.integers(1, 400),
    entity_count=st.integers(1, 60),
    window_size=st.integers(8, 70),
)
def test_dataset_matches_reference(prepare_source, small_buffers, seed, triple_count, entity_count, window_size):
    train = generate_named_triples(seed, triple_count, entity_count)
    test = generate_named_triples(seed + 1, 30, entity_count + 2, relation_count=6)
    dataset = prepare_source(format_splits(train=train, test=test), window_size=window_size)
    assert_matches_reference(dataset, train, test)


def test_fingerprint_is_independent_of_line_order_and_buffer_sizes(prepare_source, monkeypatch):
    train = generate_named_triples(0, 500)
    test = generate_named_triples(1, 50)
    fingerprint = prepare_source(format_splits(train=train, test=test)).fingerprint
    monkeypatch.setattr("bigkge.readers.text_blocks.CHUNK_BYTES", 100)
    monkeypatch.setattr("bigkge.readers.text_blocks.BLOCK_BYTES", 100)
    monkeypatch.setattr("bigkge.graph.preprocessing.spill_file.ITEMS_PER_GROUP", 10)
    assert prepare_source(format_splits(train=sorted(train * 2), test=test[::-1])).fingerprint == fingerprint
    assert prepare_source(format_splits(train=train, valid=test)).fingerprint != fingerprint


def test_hash_collisions_do_not_merge_names_or_triples(prepare_source, monkeypatch, small_buffers):
    def hash_names_to_two_bits(names):
        return hash_names(names) << 62

    def hash_without_relation(triples, seed):
        return hash_triples(triples * np.array([1, 0, 1], np.int32), seed)

    monkeypatch.setattr("bigkge.graph.preprocessing.vocabulary.hash_names", hash_names_to_two_bits)
    monkeypatch.setattr("bigkge.graph.preprocessing.external_shuffle.hash_triples", hash_without_relation)
    monkeypatch.setattr("bigkge.graph.preprocessing.splits.hash_triples", hash_without_relation)
    train = generate_named_triples(0, 400, entity_count=12)
    test = generate_named_triples(1, 100, entity_count=12)
    dataset = prepare_source(format_splits(train=train, test=test))
    assert_matches_reference(dataset, train, test)
    assert prepare_source(format_splits(train=train[::-1], test=test[::-1])).fingerprint == dataset.fingerprint


@given(names=st.lists(st.text(min_size=1), min_size=1, unique=True))
def test_name_hash_is_independent_of_adjacent_names(names):
    hashes = hash_names(create_string_array(names)).tolist()
    assert hashes == [hash_names(create_string_array([name]))[0] for name in names]
    assert len(set(hashes)) == len(names)


def test_ids_and_triples_are_shuffled(prepare_source):
    triples = [(f"{index:05}", f"r{index // 1000}", "hub") for index in range(10_000)]
    dataset = prepare_source(format_tsv(triples), window_size=1000)
    input_indices = [int(name) for name in dataset.entity_table(0, 10_001)["name"].to_pylist() if name != "hub"]
    assert abs(np.corrcoef(input_indices, range(10_000))[0, 1]) < 0.05
    heads, relations, _ = dataset.read_window(0)
    assert np.bincount(relations, minlength=10).min() > 60
    assert abs(heads.mean() - 5000) < 400


def test_labelled_split_keeps_every_row(prepare_source):
    test_text = "a\tr\tb\t1\nb\tr\tc\t1\nb\tr\tc\t1\nb\tr\ta\t-1\n"
    dataset = prepare_source({"train.tsv": "a\tr\tb\n", "test.tsv": test_text})
    triples, labels = dataset.read_labelled_triples("test")
    names = dataset.entity_table(0, 3)["name"].to_pylist()
    rows = sorted((names[head] + names[tail], label) for (head, _, tail), label in zip(triples, labels, strict=True))
    assert rows == [("ab", True), ("ba", False), ("bc", True), ("bc", True)]
    assert dataset.manifest.splits["test"] == SplitSummary(
        triple_count=2, is_labelled=True, negative_count=1, in_train_count=1, untrained_count=2
    )
    assert dataset.count_triples("test") == 2
    assert dataset.count_triples("valid") == 0
    assert dataset.read_triples("valid").shape == (0, 3)
    assert dataset.read_labelled_triples("valid") is None


@pytest.mark.parametrize(("entity_count", "fraction"), [(40, 0.1), (300, 0.1), (400, 0.45)])
def test_holdout_keeps_every_name_in_train(prepare_source, small_buffers, entity_count, fraction):
    triples = generate_named_triples(0, 500, entity_count)
    distinct_count = len(set(triples))
    dataset = prepare_source(format_tsv(triples), holdout=fraction)
    train, valid, test = (read_named_triples(dataset, split) for split in ("train", "valid", "test"))
    assert sorted(train + valid + test) == sorted(set(triples))
    max_pair_size = max(Counter(frozenset((head, tail)) for head, _, tail in set(triples)).values())
    assert 0 < len(test) < fraction * distinct_count + max_pair_size
    assert abs(len(valid) - len(test)) <= max_pair_size
    if fraction <= 0.1:
        assert len(test) > fraction * distinct_count - max_pair_size
    assert {name for triple in train for name in triple} == {name for triple in triples for name in triple}
    assert dataset.manifest.dropped.get("repeated training triples", 0) == len(triples) - distinct_count
    assert_matches_reference(dataset, train, test)

    assert prepare_source(format_tsv(triples[::-1]), holdout=fraction).fingerprint == dataset.fingerprint
    reseeded_dataset = prepare_source(format_tsv(triples), holdout=fraction, holdout_seed=1)
    assert read_named_triples(reseeded_dataset, "test") != test


@pytest.mark.parametrize("seed", range(3))
def test_holdout_keeps_the_triples_of_an_entity_pair_in_one_split(prepare_source, small_buffers, seed):
    triples = generate_named_triples(seed, 400, 60)
    triples += [(tail, relation, head) for head, relation, tail in triples[:200]]
    triples += [(tail, "inverse", head) for head, _, tail in triples[100:300]]
    dataset = prepare_source(format_tsv(triples), holdout=0.1, holdout_seed=seed)
    splits = [read_named_triples(dataset, split) for split in ("train", "valid", "test")]
    pair_sets = [{frozenset((head, tail)) for head, _, tail in split} for split in splits]
    assert sum(map(len, pair_sets)) == len(set().union(*pair_sets))
    assert sorted(triple for split in splits for triple in split) == sorted(set(triples))
    for split in splits[1:]:
        assert len(split) == pytest.approx(0.1 * len(set(triples)), abs=4)


def test_merged_holdout_has_no_pair_that_the_base_trains_on(prepare_source, tmp_path):
    base_triples = generate_named_triples(0, 200, 60)
    added_triples = [(tail, "inverse", head) for head, _, tail in base_triples] + generate_named_triples(1, 200, 60)
    base = prepare_source(format_tsv(base_triples))
    added = prepare_source(format_tsv(added_triples), holdout=0.1)
    directory = tmp_path / "merged"
    directory.mkdir()
    merge_datasets(base, added, directory, "signature", is_holdout=True)
    train, valid, test = (read_named_triples(Dataset(directory), split) for split in ("train", "valid", "test"))
    assert sorted(train + valid + test) == sorted({*base_triples, *added_triples})
    assert min(len(valid), len(test)) > 0
    train_pairs = {frozenset((head, tail)) for head, _, tail in train}
    assert train_pairs.isdisjoint(frozenset((head, tail)) for head, _, tail in valid + test)


def test_holdout_needs_two_pairs_that_train_can_spare(prepare_source):
    with pytest.raises(InputError, match="omit --holdout"):
        prepare_source("a\tr\tb\nb\tr\ta\nb\tr\tc\nc\tr\tb\n", holdout=0.25)


def test_largest_ids_do_not_overflow(tmp_path):
    max_id = 2**31 - 2
    triples = np.array([[max_id, 1, max_id - 1], [max_id, 1, max_id], [max_id - 1, 1, max_id]], np.int32)
    assert len(set(hash_triples(triples, 2**32 - 1).tolist())) == 3
    with closing(GraphStatistics(tmp_path, [0, max_id - 1, max_id + 1], 2)) as statistics:
        statistics.add_triples(0, create_table(head=triples[:, 0], relation=triples[:, 1], tail=triples[:, 2]))
        assert statistics.compute_degrees(1).tolist() == [2, 4]
        assert statistics.create_relation_table(create_string_array(["r", "s"]))["tph"].to_pylist() == [1, 1.5]


def test_example_dataset_is_stable(tmp_path):
    dataset = prepare("example", tmp_path / "dataset")
    for split, triples in generate_example_splits().items():
        assert read_named_triples(dataset, split) == sorted(triples)
    assert dataset.manifest.untrained_entity_count == 0
    # Another fingerprint means other ids than in users' runs, which requires a new format version.
    assert dataset.fingerprint == "7f58a955119743607de7afaec9f9fb77"
