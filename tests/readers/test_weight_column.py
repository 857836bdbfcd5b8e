"""The weight column: where it is found, and which values are refused."""

import json

import pyarrow as pa
import pytest

from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.batch import ReadReport
from bigkge.readers.sources import iterate_batches, open_single_split
from tests.support.graphs import read_named_triples, read_weight_by_triple

ROWS = [("Oslo", "in", "Norway", 0.5), ("Bergen", "in", "Norway", 2.0), ("Bergen", "near", "Oslo", 0.0)]
EXPECTED_WEIGHTS = {(head, relation, tail): weight for head, relation, tail, weight in ROWS}
HEADER = "head,relation,tail,weight\n"


def format_rows(header, template="{h},{r},{t},{w}"):
    return header + "".join(template.format(h=h, r=r, t=t, w=w) + "\n" for h, r, t, w in ROWS)


def create_weighted_table(weights):
    heads, relations, tails, _ = zip(*ROWS, strict=True)
    return pa.table({"head": heads, "relation": relations, "tail": tails, "weight": weights})


def format_json_lines(weights):
    rows = zip(ROWS, weights, strict=True)
    return "".join(json.dumps({"head": h, "relation": r, "tail": t, "weight": w}) + "\n" for (h, r, t, _), w in rows)


@pytest.mark.parametrize(
    ("header", "template", "options"),
    [
        (HEADER, "{h},{r},{t},{w}", {}),
        ("Weight\tsrc\tdst\ttype\n", " {w} \t{h}\t{t}\t{r}", {}),
        (":START_ID,:END_ID,:TYPE,weight:float\n", "{h},{t},{r},{w:e}", {}),
        ("Source,Target,Type,Label,Weight\n", "{h},{t},Directed,{r},{w}", {}),
        ("head,relation,tail,weight,label\n", "{h},{r},{t},{w},1", {}),
        ("town,how,place,weight\n", "{h},{r},{t},{w}", {"header": True}),
        ("", "{h},{r},{t},{w}", {"columns": "head,relation,tail,weight"}),
        ("", "{w},x,{h},{t},{r}", {"columns": "weight,_,head,tail,relation"}),
        ("weight,tail,relation,head\n", "{w},{t},{r},{h}", {"columns": "head,relation,tail,weight"}),
        ("", "{h},{r},{t},x,{w}", {"columns": "1,2,3,weight=5"}),
        ("a,b,c,weight\n", "{h},{r},{t},{w}", {"columns": "a,b,c,weight"}),
        ("a,b,c,weight,Trust\n", "{h},{r},{t},7,{w}", {"columns": "a,b,c,weight=trust"}),
        ("head,tail,relation,weight\n", "{h},{t},{r},{w}", {"columns": "1,3,2,weight"}),
    ],
)
def test_weights_are_read_from_text(prepare_source, header, template, options):
    dataset = prepare_source(format_rows(header, template), **options)
    assert read_weight_by_triple(dataset) == EXPECTED_WEIGHTS


@pytest.mark.parametrize(
    ("header", "columns"), [("source,target,weight\n", None), ("", "head,tail,weight"), ("", "1,2,weight=3")]
)
def test_edge_list_has_weights(prepare_source, header, columns):
    dataset = prepare_source(format_rows(header, "{h},{t},{w}"), columns=columns)
    assert read_weight_by_triple(dataset) == {(h, "linked_to", t): w for h, _, t, w in ROWS}


@pytest.mark.parametrize("weights", [[0.5, 2, 0], [1, 2.5, 0], ["0.5", "2", "0"], [0.5, "2", -0.0]])
def test_weights_are_read_from_json_lines(prepare_source, weights):
    dataset = prepare_source(format_json_lines(weights))
    assert read_weight_by_triple(dataset) == dict(zip(EXPECTED_WEIGHTS, map(float, weights), strict=True))


@pytest.mark.parametrize("weight_type", [pa.float32(), pa.float64(), pa.int8(), pa.string(), pa.decimal128(22, 2)])
def test_weights_are_read_from_a_table(prepare_source, weight_type):
    dataset = prepare_source(create_weighted_table(pa.array([1, 2, 0]).cast(weight_type)))
    assert read_weight_by_triple(dataset) == dict(zip(EXPECTED_WEIGHTS, [1, 2, 0], strict=True))


@pytest.mark.parametrize("text", ["-0.1", "nan", "inf", "-Infinity", "1e39", "2e9", "", "high", '"0,5"'])
def test_invalid_weight_is_refused_with_its_line(prepare_source, text):
    source = format_rows(HEADER) + f"\nOslo,near,Bergen,{text}\n"
    with pytest.raises(InputError, match=r"graph.txt, line 6: the weight .* from 0 to .*--no-weights"):
        prepare_source(source)
    assert not prepare_source(source, weights=False).has_weights


@pytest.mark.parametrize("value", [-1.0, float("nan"), float("inf"), None])
def test_invalid_number_is_refused_with_its_row(prepare_source, value):
    with pytest.raises(InputError, match="row 2: the weight"):
        prepare_source(create_weighted_table([1.0, value, 1.0]))
    with pytest.raises(InputError, match="line 2: the weight"):
        prepare_source(format_json_lines([1.0, value, 1.0]))


@pytest.mark.parametrize(
    ("source", "columns", "message"),
    [
        (format_rows(HEADER), "head,relation,tail,weight=trust", "'trust', but no unused column has that name"),
        (format_rows(""), "1,2,3,weight", "no header has the weight column"),
        (format_rows(""), "1,2,3,weight=5", "column 5, but found 4 columns"),
        (format_rows(""), "1,2,3,weight=3", "column 3, but it has another role"),
        (format_rows(""), "1,2,3,weight=4,weight", "more than once"),
        (format_rows(""), None, "give --columns 1,2,3, and append ,weight=4 if it is a weight"),
        (format_rows("head,relation,tail,weight,Weight\n", "{h},{r},{t},{w},1"), None, "could each be the weight"),
        (format_rows("relation,tail,weight\n", "{r},{t},{w}"), None, "'relation', 'tail', 'weight' may be a header"),
        (format_rows(HEADER, "{h},{r},{t},0"), None, "every training triple has weight 0"),
        (
            {"train/a.csv": format_rows(HEADER), "train/b.csv": "a,in,b\n"},
            None,
            "a weight column, and others have none",
        ),
    ],
)
def test_doubtful_weight_column_is_refused(prepare_source, source, columns, message):
    with pytest.raises(InputError, match=message):
        prepare_source(source, columns=columns)


def test_weight_that_appears_late_in_json_lines_is_refused(prepare_source, monkeypatch):
    monkeypatch.setattr("bigkge.readers.json_lines.SAMPLE_ROWS", 2)
    unweighted_lines = 2 * '{"head": "a", "relation": "r", "tail": "b"}\n'
    with pytest.raises(InputError, match="line 3: the key 'weight' is absent"):
        prepare_source(unweighted_lines + format_json_lines([1, 1, 1]))


def test_columns_flag_without_weight_ignores_it_with_a_note(prepare_source):
    dataset = prepare_source(format_rows(HEADER), columns="head,relation,tail")
    assert not dataset.has_weights
    assert "the weight column is not used; to use it, add weight to --columns" in dataset.manifest.notes


@pytest.mark.parametrize("columns", [None, "head,relation,tail,weight"])
def test_only_training_triples_have_weights(prepare_source, columns):
    files = {
        "train.csv": format_rows(HEADER),
        "valid.csv": HEADER + "Oslo,near,Bergen,\n",
        "test.csv": "Oslo,in,Oslo\n",
    }
    dataset = prepare_source(files, columns=columns)
    assert read_weight_by_triple(dataset) == EXPECTED_WEIGHTS
    assert read_named_triples(dataset, "valid") == [("Oslo", "near", "Bergen")]
    assert dataset.manifest.notes == ["weights are used only for training triples"]

    lookup_source = open_single_split(create_weighted_table([-1, -1, -1]))
    (batch,) = iterate_batches(lookup_source, ReadOptions(columns=columns), ReadReport())
    assert (len(batch), batch.weights) == (len(ROWS), None)
