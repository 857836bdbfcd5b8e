"""Weights in a dataset: duplicates, order, splits, merging, and datasets of format 1."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigkge.cli.display.dataset import format_dataset_summary
from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset, DatasetSubset
from bigkge.graph.preparation import prepare
from bigkge.graph.preprocessing.merge import merge_datasets
from tests.support.graphs import generate_random_triples, read_named_triples, read_weight_by_triple

HEADER = "head\trelation\ttail\tweight\n"
TRIPLES = [(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in generate_random_triples(600, 14, 3)]
WEIGHTS = (np.random.default_rng(1).integers(40, size=len(TRIPLES)) / 8).tolist()


def format_rows(triples, weights=None):
    if weights is None:
        return "".join("\t".join(triple) + "\n" for triple in triples)
    return HEADER + format_rows([(*triple, str(weight)) for triple, weight in zip(triples, weights, strict=True)])


def find_largest_weights(triples, weights):
    return dict(sorted(zip(triples, weights, strict=True)))


def test_repeated_triple_keeps_its_largest_weight_in_any_line_order(prepare_source, small_buffers):
    dataset = prepare_source(format_rows(TRIPLES, WEIGHTS))
    expected = find_largest_weights(TRIPLES, WEIGHTS)
    assert read_weight_by_triple(dataset) == expected
    assert dataset.manifest.dropped["repeated training triples"] == len(TRIPLES) - len(expected) > 0
    assert prepare_source(format_rows(TRIPLES[::-1], WEIGHTS[::-1])).fingerprint == dataset.fingerprint
    assert prepare_source(format_rows(TRIPLES, WEIGHTS[::-1])).fingerprint != dataset.fingerprint

    weights = list(expected.values())
    summary = f"from 0 to {max(weights)}, mean {np.mean(weights):.3g}; {weights.count(0)} triples have weight 0"
    assert summary in format_dataset_summary(dataset)
    stored_weights = pq.read_table(dataset.path / "train")["weight"]
    assert (stored_weights.type, sorted(stored_weights.to_pylist())) == (pa.float32(), sorted(weights))


@pytest.mark.parametrize("holdout", [0, 0.1])
def test_weights_change_neither_the_order_nor_the_splits_nor_the_statistics(prepare_source, small_buffers, holdout):
    weighted = prepare_source(format_rows(TRIPLES, WEIGHTS), holdout=holdout)
    unweighted = prepare_source(format_rows(TRIPLES), holdout=holdout)
    assert (weighted.has_weights, unweighted.has_weights) == (True, False)
    assert weighted.read_training_triples().tolist() == unweighted.read_training_triples().tolist()
    assert weighted.read_triples("test").tolist() == unweighted.read_triples("test").tolist()
    assert weighted.relation_table == unweighted.relation_table
    assert weighted.entity_table(0, 14) == unweighted.entity_table(0, 14)
    assert read_weight_by_triple(weighted).items() <= find_largest_weights(TRIPLES, WEIGHTS).items()
    assert set(read_weight_by_triple(unweighted).values()) == {1}


def test_dropped_rows_take_their_weights_with_them(prepare_source, tmp_path):
    (tmp_path / "pairs.tsv").write_text("c\ta\n")
    source = "head,relation,tail,label,weight\na,r,b,0,9\na,r,c,1,8\n,,,,\na,r,b,1,2\nb,r,c,1,3\n"
    dataset = prepare_source(source, exclude_pairs=tmp_path / "pairs.tsv")
    assert read_weight_by_triple(dataset) == {("a", "r", "b"): 2, ("b", "r", "c"): 3}


@pytest.mark.parametrize(("base_weights", "new_weights"), [(WEIGHTS, WEIGHTS), (None, WEIGHTS), (WEIGHTS, None)])
def test_merged_dataset_and_its_subset_keep_the_weights(prepare_source, create_directory, base_weights, new_weights):
    base = prepare_source(format_rows(TRIPLES[:100], base_weights and base_weights[:100]))
    new = prepare_source(format_rows(TRIPLES[100:], new_weights and new_weights[100:]), holdout=0.1)
    directory = create_directory()
    added_triples = merge_datasets(base, new, directory, "signature", is_holdout=True)
    assert len(added_triples) > new.count_triples("train"), "some held-out triples must return to train"

    ones = [1] * len(TRIPLES)
    expected = find_largest_weights(TRIPLES, (base_weights or ones)[:100] + (new_weights or ones)[100:])
    merged = Dataset(directory)
    for triple in read_named_triples(merged, "valid") + read_named_triples(merged, "test"):
        del expected[triple]
    assert read_weight_by_triple(merged) == expected
    subset_weights = read_weight_by_triple(DatasetSubset(directory, added_triples))
    assert len(subset_weights) == len(added_triples)
    assert subset_weights.items() <= expected.items()


def test_format_one_dataset_keeps_ignoring_the_weight_column(tmp_path, monkeypatch):
    source = tmp_path / "graph.tsv"
    source.write_text(format_rows(TRIPLES, [-1] * len(TRIPLES)))
    with monkeypatch.context() as patch:
        patch.setattr("bigkge.graph.manifest.DATASET_FORMAT_VERSION", 1)
        prepare(source, tmp_path / "old", ReadOptions(weights=False))
    prepare(source, tmp_path / "new", ReadOptions(weights=False))

    source.write_text(format_rows(TRIPLES, WEIGHTS))
    assert not prepare(source, tmp_path / "old").has_weights
    with pytest.raises(InputError, match=r"different source \(without weights, not with them\)"):
        prepare(source, tmp_path / "new")
