"""Every input format gives the same dataset, and invalid input is rejected with its location and cause."""

import bz2
import csv
import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigkge.config import limits
from bigkge.errors import InputError
from tests.support.graphs import read_named_triples

TRIPLES = [("007", "r", "7"), ("NA", "s", "München"), ("a", "r", "b")]
TSV_TEXT = "007\tr\t7\nNA\ts\tMünchen\na\tr\tb\n"
CSV_TEXT = TSV_TEXT.replace("\t", ",")
HEAD_TAIL_RELATION_TEXT = "".join(f"{head}\t{tail}\t{relation}\n" for head, relation, tail in TRIPLES)
NTRIPLES_TEXT = "".join(f"<{head}> <{relation}> <{tail}> .\n" for head, relation, tail in TRIPLES)
OPENKE_FILES = {
    "train2id.txt": "3\n0 1 1\n2 3 0\n4 5 1\n",
    "entity2id.txt": "7\n7\t1\n007\t0\nNA\t2\nMünchen\t3\na 4\nb\t5\nunused name\t9\n",
    "relation2id.txt": "2\ns\t0\nr\t1\n",
}


def create_triple_table(rows=TRIPLES, names=("head", "relation", "tail")):
    return pa.table([list(column) for column in zip(*rows, strict=True)], names=list(names))


def encode_parquet(table):
    sink = io.BytesIO()
    pq.write_table(table, sink)
    return sink.getvalue()


def format_csv(rows, **format_options):
    text = io.StringIO()
    csv.writer(text, **format_options).writerows(rows)
    return text.getvalue()


# case -> (source, options)
VALID_INPUTS = {
    "no final newline": (TSV_TEXT[:-1], {}),
    "commas": (CSV_TEXT, {}),
    "semicolons": (TSV_TEXT.replace("\t", ";"), {"name": "g.csv"}),
    "space after commas": ('007, r, "7"\nNA, s, München\na, r, b\n', {}),
    "space after semicolons": (TSV_TEXT.replace("\t", "; "), {}),
    "spaces": (TSV_TEXT.replace("\t", " "), {}),
    "aligned": ("007  r  7\n  NA s  München \n\na    r  b\n", {}),
    "spaces and tabs": ("007 r\t7\nNA s\tMünchen\na r\tb\n", {"separator": "whitespace"}),
    "byte-order mark and CRLF": ("\ufeff" + TSV_TEXT.replace("\n", "\r\n"), {}),
    "CR": (TSV_TEXT.replace("\n", "\r"), {}),
    "empty rows": ("\n" + TSV_TEXT.replace("\n", "\n\t\t\n \n\n"), {}),
    "trailing separator": (CSV_TEXT.replace("\n", ",\n"), {}),
    "some trailing separators": (TSV_TEXT.replace("\n", "\t\n", 1), {}),
    "header": ("Subject\tPREDICATE\tobject\n" + TSV_TEXT, {}),
    "other order": ("source\ttarget\trelation\n" + HEAD_TAIL_RELATION_TEXT, {}),
    "titles": ("My graph\nof 2024,,\n\nhead,relation,tail\n" + CSV_TEXT, {}),
    "title of three words": ("My small graph\nhead\trelation\ttail\n" + TSV_TEXT, {}),
    "repeated header": ("head,relation,tail\n" + CSV_TEXT + "head,relation,tail\n", {}),
    "extra columns": (format_csv([("", "head", "relation", "tail", "x")] + [(1, *row, "a\nb") for row in TRIPLES]), {}),
    "quoted header": (format_csv([("head", "relation", "tail"), *TRIPLES], delimiter="\t", quoting=csv.QUOTE_ALL), {}),
    "quoted tabs": (format_csv(TRIPLES, delimiter="\t", quoting=csv.QUOTE_ALL), {"separator": "quoted-tab"}),
    "columns by role": (HEAD_TAIL_RELATION_TEXT, {"columns": "head,tail,relation"}),
    "columns by number": (HEAD_TAIL_RELATION_TEXT.replace("\n", "\t0.5\tx\n"), {"columns": "1,3,2"}),
    "columns by name": ("Src\tdst\ttype\n" + HEAD_TAIL_RELATION_TEXT, {"columns": "src,type,dst"}),
    "column skipped": ("".join(f"9\t{line}\n" for line in TSV_TEXT.splitlines()), {"columns": "_,head,relation,tail"}),
    "labels": (TSV_TEXT.replace("\n", "\t1\n") + "x\ty\tz\t-1\nx\ty\tw\tFALSE\n", {"columns": "1,2,3,4"}),
    "padded names": (TSV_TEXT.replace("\t", " \t ") + " \t \t \n", {}),
    "cp1252": (TSV_TEXT.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (TSV_TEXT.encode("utf-16"), {"encoding": "utf-16"}),
    "gzip members": (gzip.compress(TSV_TEXT[:5].encode()) + gzip.compress(TSV_TEXT[5:].encode()), {"name": "g.tsv.gz"}),
    "bzip2": (bz2.compress(CSV_TEXT.encode()), {"name": "g.csv.bz2"}),
    "zstd": (pa.compress(TSV_TEXT.encode(), "zstd", asbytes=True), {"name": "g.zst"}),
    "N-Triples": (gzip.compress(NTRIPLES_TEXT.encode()), {"name": "g.nt.gz"}),
    "N-Triples by content": ("# comment\n" + NTRIPLES_TEXT, {}),
    "table": (create_triple_table(), {}),
    "dictionary table": (
        pa.table([column.dictionary_encode() for column in create_triple_table().columns], names=["h", "r", "t"]),
        {},
    ),
    "Parquet": (encode_parquet(create_triple_table().select([2, 0, 1])), {"name": "g.parquet"}),
    "Parquet directory": (
        {
            "a.parquet": encode_parquet(create_triple_table()[:1]),
            "b": encode_parquet(create_triple_table()[1:]),
            "_SUCCESS": "",
        },
        {},
    ),
    "shards": (
        {
            "train-00-of-02.parquet": encode_parquet(create_triple_table()[:1]),
            "train-01-of-02.parquet": encode_parquet(create_triple_table()[1:]),
        },
        {},
    ),
    "split directory": ({"train/a.tsv": TSV_TEXT, "train/b.csv": CSV_TEXT}, {}),
    "OpenKE": (OPENKE_FILES, {}),
}


@pytest.mark.parametrize("case", VALID_INPUTS)
def test_every_format_gives_the_same_dataset(prepare_source, case):
    source, options = VALID_INPUTS[case]
    dataset = prepare_source(source, **options)
    assert read_named_triples(dataset) == TRIPLES
    assert dataset.fingerprint == prepare_source(TSV_TEXT).fingerprint


LONG_TSV_TEXT = "".join(f"e{number}\tr\tf{number}\r\n" for number in range(200))
# case -> (source, options, pattern of the error message)
INVALID_INPUTS = {
    "short line": (TSV_TEXT + "\nx\ty\n", {}, r"graph.txt, line 5: expected 3 tab-separated fields, found 2"),
    "two columns with spaces": ("New York\tUSA\n", {}, "line 1: .*by tab or by whitespace"),
    "long line": (TSV_TEXT + "x\ty\tz\tw\n", {}, "line 4: expected 3 .* found 4"),
    "late short line": (LONG_TSV_TEXT + "x\n", {}, "line 201: expected 3"),
    "short line of spaces": ("a r b\nc r d\ne  r\n", {}, "line 3: expected 3 whitespace"),
    "empty name": ("title\nhead,relation,tail\n\na,r,\n", {}, "line 4: the tail is empty"),
    "after a quoted newline": ('"a\nb",r,c\n,r,d\n', {"name": "g.csv"}, "line 3: the head is empty"),
    "the first of two errors": ("a\t\tb\n" + LONG_TSV_TEXT + "x\t\ty\n", {}, "line 1: the relation is empty"),
    "unknown label": ("a\tr\tb\t1\na\tr\tc\tmaybe\n", {}, "line 2: unknown label 'maybe'"),
    "missing label": ("a\tr\tb\t1\na\tr\tc\n", {}, "line 2: expected 4"),
    "unclosed quote": (CSV_TEXT + '"x,y,z\n' + CSV_TEXT, {}, "line 4: a field opens with a quote"),
    "unclosed last quote": (CSV_TEXT + 'x,y,"z\n' + CSV_TEXT, {}, "line 4: a field opens with a quote"),
    "text after a quote": (CSV_TEXT + '"x" 2,y,z\n', {}, "line 4: a field opens with a quote"),
    "empty file": ("", {}, "graph.txt .* no triples"),
    "only separators": (",,\n", {}, "graph.txt"),
    "only a header": ("head,relation,tail\n", {}, "no triples"),
    "only false rows": ("a\tr\tb\t-1\n", {"columns": "1,2,3,4"}, "no triples to use.*labelled false"),
    "empty split": ({"train.txt": TSV_TEXT, "test.txt": "\n"}, {}, "test.txt .* no triples"),
    "binary": (b"\x00\x01\x02", {}, "line 1: .*binary file"),
    "not UTF-8": ((LONG_TSV_TEXT + TSV_TEXT).encode("cp1252"), {}, "graph.txt, line 202: .*--encoding"),
    "unknown encoding": (TSV_TEXT, {"encoding": "rot13"}, "--encoding 'rot13'"),
    "truncated gzip": (gzip.compress(LONG_TSV_TEXT.encode())[:-30], {"name": "g.gz"}, "g.gz cannot be read as gzip"),
    "truncated zstd": (
        pa.compress(LONG_TSV_TEXT.encode(), "zstd", asbytes=True)[:-9],
        {"name": "g.zst"},
        "cannot be read as zstd",
    ),
    "five columns": ("a\tb\tc\td\te\n", {}, "line 1: .*found 5 columns.*--columns"),
    "two separators fit": ("a,b;c,d;e\n", {}, "comma or by semicolon.*--separator"),
    "two heads": ("subject,subject,predicate,object\n", {}, "could each be the head"),
    "bad --columns": (TSV_TEXT, {"columns": "head"}, "--columns 'head' must"),
    "absent --columns": (TSV_TEXT, {"columns": "x,y,z"}, "no header has"),
    "too many --columns": (TSV_TEXT, {"columns": "1,2,4"}, "needs 4 columns, found 3"),
    "bad N-Triples": (NTRIPLES_TEXT * 20 + "<a> <b> .\n", {}, "line 61: not N-Triples"),
    "empty IRI": ('#\n<a> <b> "c" .\n<a> <b> <> .\n', {}, "line 3: the tail is empty"),
    "null": (create_triple_table([*TRIPLES * 9, ("a", None, "b")]), {}, "row 28: the relation is empty"),
    "floats": (create_triple_table([(1.0, "r", 2.0)]), {}, "'head' has the type double"),
    "lists": (create_triple_table([(["a"], "r", "b")]), {}, "'head' cannot be read as text"),
    "ambiguous columns": (create_triple_table(names=("target", "b", "c")), {}, "--columns"),
    "truncated Parquet": (
        encode_parquet(create_triple_table())[:-20],
        {"name": "g.parquet"},
        "g.parquet cannot be read as Parquet",
    ),
    "no train": ({"test.txt": TSV_TEXT}, {}, "no train file.*'test.txt'"),
    "two valid files": (
        {"train.txt": TSV_TEXT, "valid.txt": TSV_TEXT, "dev.txt": TSV_TEXT},
        {},
        "could each be the valid",
    ),
    "holdout with splits": ({"train.txt": TSV_TEXT, "dev.txt": TSV_TEXT}, {"holdout": 0.1}, "has its own"),
    "nothing to hold out": (TSV_TEXT, {"holdout": 0.1}, "--holdout cannot"),
    "OpenKE count": (OPENKE_FILES | {"train2id.txt": "2\n0 1 1\n"}, {}, "line 1: the count is 2, but 1"),
    "OpenKE id": (OPENKE_FILES | {"train2id.txt": "2\n0 1 1\n0 77 1\n"}, {}, "line 3: '77' is not an id in entity2id"),
    "OpenKE name twice": (OPENKE_FILES | {"relation2id.txt": "2\nr\t0\nr\t1\n"}, {}, "line 3: an earlier line"),
    "OpenKE without maps": ({"train2id.txt": "1\n0 1 0\n"}, {}, "no entity2id.txt"),
}


@pytest.mark.parametrize("use_small_buffers", [False, True])
@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_is_rejected_with_location_and_cause(prepare_source, request, case, use_small_buffers):
    if use_small_buffers:
        request.getfixturevalue("small_buffers")
    source, options, message = INVALID_INPUTS[case]
    with pytest.raises(InputError, match=message):
        prepare_source(source, **options)


NON_STRING_LITERALS = ["NA", "nan", "null", "007", "7", "1e5", "\\N"]
NAMES_WITH_DELIMITERS = ['"', '"a"', 'a"b', "a,b", "a;b", "#a", "a b", " a"]
UNICODE_NAMES = ["語" * 3500, "\ufeffa", "a\u2028b", "a\x0cb", "é", "e\u0301"]
EDGE_CASE_NAMES = NON_STRING_LITERALS + NAMES_WITH_DELIMITERS + UNICODE_NAMES


def create_graph_strategy(excluded_characters):
    edge_case_names = [name for name in EDGE_CASE_NAMES if not set(name) & set(excluded_characters)]
    characters = st.characters(codec="utf-8", exclude_characters=excluded_characters)
    names = st.sampled_from(edge_case_names) | st.text(characters, min_size=1)
    return st.lists(st.tuples(names, names, names), max_size=12).map(lambda rows: [("a", "r", "b"), *rows])


VERBATIM_OPTIONS = {"strip": False, "header": False, "columns": "head,relation,tail"}


@given(rows=create_graph_strategy("\0\t\r\n"))
def test_names_round_trip_through_tsv(prepare_source, small_buffers, rows):
    dataset = prepare_source("".join("\t".join(row) + "\n" for row in rows), **VERBATIM_OPTIONS)
    assert read_named_triples(dataset) == sorted(set(rows))


@given(rows=create_graph_strategy("\0"), separator=st.sampled_from(",;"))
def test_names_round_trip_through_csv(prepare_source, small_buffers, rows, separator):
    dataset = prepare_source(format_csv(rows, delimiter=separator), name="g.csv", **VERBATIM_OPTIONS)
    assert read_named_triples(dataset) == sorted(set(rows))


@given(rows=create_graph_strategy("\0\t\r\n "))
def test_names_round_trip_through_whitespace_separated_text(prepare_source, small_buffers, rows):
    dataset = prepare_source("".join(" ".join(row) + "\n" for row in rows), **VERBATIM_OPTIONS)
    assert read_named_triples(dataset) == sorted(set(rows))


@given(rows=create_graph_strategy(""))
def test_names_round_trip_through_parquet(prepare_source, rows):
    dataset = prepare_source(encode_parquet(create_triple_table(rows)), strip=False)
    assert read_named_triples(dataset) == sorted(set(rows))


@given(text=st.text('ab1 ,;\t"\r\n', max_size=40))
def test_any_text_is_read_or_raises_input_error(prepare_source, text):
    try:
        assert prepare_source(text).count_triples("train") > 0
    except InputError as error:
        assert "graph.txt" in str(error)


def test_triple_above_the_header_is_read(prepare_source):
    dataset = prepare_source("x,y,z\nhead,relation,tail\n" + CSV_TEXT)
    assert read_named_triples(dataset) == [*TRIPLES, ("x", "y", "z")]


def test_dropped_rows_are_counted(prepare_source):
    dataset = prepare_source("Title\nhead,relation,tail,label\n\n,,,\na,r,b,1\na,r,b,1\na,r,c,0\n")
    assert dataset.manifest.dropped == {
        "title lines": 1,
        "header lines": 1,
        "empty rows": 2,
        "repeated training triples": 1,
        "training rows labelled false": 1,
    }


def test_unused_openke_names_are_counted(prepare_source):
    assert prepare_source(OPENKE_FILES).manifest.dropped == {"names in entity2id.txt that no triple uses": 1}


def test_ntriples_literals_are_dropped(prepare_source):
    text = '# a\n_:b1 <http://x/p> <http://x/\\u00e9> .\n_:b1 <http://x/p> "a b"@en .\n'
    dataset = prepare_source(text, name="g.nt")
    assert read_named_triples(dataset) == [("_:b1", "http://x/p", "http://x/é")]
    assert dataset.manifest.dropped == {"statements whose object is a literal": 1, "comments and empty lines": 1}


@pytest.mark.parametrize(
    "file_names",
    [
        ("train.txt", "dev.txt", "test.txt"),
        ("Train.csv", "validation.csv", "test.csv"),
        [f"freebase_mtr100_mte100-{split}.txt" for split in ("train", "valid", "test")],
        [f"wordnet-mlj12-{split}.txt" for split in ("train", "valid", "test")],
    ],
)
def test_splits_are_found_by_file_name(prepare_source, file_names):
    split_files = dict(zip(file_names, (TSV_TEXT, "a\ts\tb\n", "b\ts\ta\n"), strict=True))
    dataset = prepare_source(split_files | {"README": "words"})
    assert read_named_triples(dataset, "valid") == [("a", "s", "b")]
    assert read_named_triples(dataset, "test") == [("b", "s", "a")]
    assert dataset.manifest.notes == ["not read: 'README'"]


def test_train_may_lack_the_label_column_of_the_columns_flag(prepare_source):
    files = {"train.txt": HEAD_TAIL_RELATION_TEXT, "test.txt": "a\tb\ts\t1\nb\ta\ts\t-1\n"}
    dataset = prepare_source(files, columns="head,tail,relation,label")
    assert read_named_triples(dataset, "test") == [("a", "s", "b")]
    assert "if one is a label" in prepare_source(files, columns="head,tail,relation").manifest.notes[0]


def test_partition_directories_are_text_columns(prepare_source):
    pairs = encode_parquet(create_triple_table([(1, 2)], names=("head", "tail")))
    dataset = prepare_source({"relation=007/0.parquet": pairs, "relation=a%2Fb/0.parquet": pairs})
    assert read_named_triples(dataset) == [("1", "007", "2"), ("1", "a/b", "2")]


def test_quotes_in_some_names_add_a_note(prepare_source):
    assert "quoted-tab" in " ".join(prepare_source('"a"\tr\tb\n').manifest.notes)


def test_line_length_limit(prepare_source):
    name = "x" * (limits.MAX_LINE_BYTES - 4)
    assert prepare_source(f"{TSV_TEXT}a\tr\t{name}\n").count_triples("train") == 4
    with pytest.raises(InputError, match="line 4: the line is longer than the limit"):
        prepare_source(f"{TSV_TEXT}a\tr\t{name}x\n")


@pytest.mark.parametrize(
    ("limit_name", "limit", "noun"), [("MAX_ENTITY_COUNT", 6, "entities"), ("MAX_RELATION_COUNT", 2, "relations")]
)
def test_vocabulary_size_limits(prepare_source, monkeypatch, limit_name, limit, noun):
    monkeypatch.setattr(limits, limit_name, limit)
    assert prepare_source(TSV_TEXT).count_triples("train") == 3
    with pytest.raises(InputError, match=f"more than {limit} {noun}"):
        prepare_source(TSV_TEXT + "a\tnew\tname\n")
