"""Each file format and directory layout gives the triples of the plain file, or is rejected by its name."""

import gzip
import io
import json
import lzma
import pickle
import tarfile
import uuid
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.schema import MENTION_SCHEMA, PAIR_SCHEMA, TEXT_SCORE_SCHEMA
from bigkge.readers.sources import read_records
from tests.support.graphs import read_named_triples

ROLES = ("head", "relation", "tail")
TRIPLES = [("007", "r", "7"), ("2020-01-01", "s", "München"), ("a", "r", "b")]
TEST_TRIPLES = [("b", "s", "a")]


def format_rows(template, rows=TRIPLES):
    return "".join(template.format(*row) for row in rows)


def format_tsv(rows=TRIPLES):
    return format_rows("{}\t{}\t{}\n", rows)


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def create_table(rows=TRIPLES, names=ROLES):
    return pa.table([list(column) for column in zip(*rows, strict=True)], names=list(names))


def encode_parquet(table):
    sink = io.BytesIO()
    pq.write_table(table, sink)
    return sink.getvalue()


def encode_zip(contents_by_name, compression=zipfile.ZIP_DEFLATED):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", compression) as archive:
        for name, contents in contents_by_name.items():
            archive.writestr(name, contents)
    return sink.getvalue()


def encode_tar():
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("train.txt"))
    return sink.getvalue()


def encode_npy():
    sink = io.BytesIO()
    np.save(sink, np.zeros((2, 3), int))
    return sink.getvalue()


def create_delta_table(*later_actions):
    """Return a table whose second commit replaces a file, to delete the row (x, r, y)."""
    return {
        "old.parquet": encode_parquet(create_table([*TRIPLES, ("x", "r", "y")])),
        "new file.parquet": PARQUET,
        f"_delta_log/{0:020}.json": format_json_lines([{"metaData": {}}, {"add": {"path": "old.parquet"}}]),
        f"_delta_log/{1:020}.json": format_json_lines(
            [{"add": {"path": "new%20file.parquet"}}, {"remove": {"path": "old.parquet"}}, *later_actions]
        ),
    }


TSV = format_tsv()
TEST_TSV = format_tsv(TEST_TRIPLES)
PARQUET = encode_parquet(create_table())
TEST_PARQUET = encode_parquet(create_table(TEST_TRIPLES))
RECORDS = [dict(zip(ROLES, triple, strict=True)) for triple in TRIPLES]
JSON_LINES = format_json_lines(RECORDS)
TURTLE = "@prefix x: <http://x/> .\n" + format_rows("<{}>\n  <{}> <{}> ; x:name 'a' .\n")
NQUADS = format_rows("<{}> <{}> <{}> <graph> .\n")
LIBKGE_FILES = {
    "entity_ids.del": "0\t007\n1\t7\n2\t2020-01-01\n3\tMünchen\n4\ta\n5\tb\n",
    "relation_ids.del": "0\tr\n1\ts\n",
    "train.del": "0\t0\t1\n2\t1\t3\n4\t0\t5\n",
    "test.del": "5\t1\t4\n",
    "train_sample.del": "0\t0\t1\n",
    "valid_without_unseen.del": "0\t0\t1\n",
    "dataset.yaml": "dataset: {}\n",
}

# case -> (source, file name)
SINGLE_SPLIT_SOURCES = {
    "JSON Lines": (JSON_LINES, "g.jsonl"),
    "JSON Lines by content": ("\ufeff\n" + JSON_LINES.replace("\n", "\r\n\r\n"), "g.json"),
    "JSON Lines in any key order": (
        format_json_lines([RECORDS[0], *({"extra": [{}], **dict(reversed(row.items()))} for row in RECORDS[1:])]),
        "g.ndjson",
    ),
    "JSON Lines with mixed types": (gzip.compress(JSON_LINES.replace('"7"', "7").encode()), "g.jsonl.gz"),
    "Turtle": (TURTLE, "g.ttl"),
    "Turtle by content": ("# comment\n" + TURTLE, "g.owl"),
    "TriG": ("<graph> {\n" + format_rows("<{}> <{}> <{}> .\n") + "}\n", "g.trig"),
    "N-Quads": (NQUADS, "g.nq"),
    "N-Quads by content": (NQUADS, "g.txt"),
    "xz streams": (lzma.compress(TSV[:5].encode()) + lzma.compress(TSV[5:].encode()), "g.tsv.xz"),
    "gzip without its suffix": (gzip.compress(TSV.encode()), "g.tsv"),
    "decompressed download": (TSV, "g.tsv.gz"),
    "TSV named xls": (TSV, "g.xls"),
    "zip of one file": (encode_zip({"a/b/edges.tsv": TSV, "README.md": "", "__MACOSX/a/._b": "\0"}), "g.zip"),
    "zip of gzip": (encode_zip({"g.tsv.gz": gzip.compress(TSV.encode())}), "g.zip"),
    "zip of Parquet": (encode_zip({"g.parquet": PARQUET}), "g.zip"),
    "zip with a parent reference": (encode_zip({"../g.tsv": TSV}), "g.zip"),
    "numbered parts": ({"train.txt": format_tsv(TRIPLES[:1]), "train2.txt": format_tsv(TRIPLES[1:])}, ""),
    "named parts": ({"train_part1.txt": format_tsv(TRIPLES[:1]), "train_part2.txt": format_tsv(TRIPLES[1:])}, ""),
    "repository of one file": ({"README.md": "# Graph", "data/edges.tsv": TSV}, ""),
    "Delta table": (create_delta_table(), ""),
    "Hive partitions": (
        {
            "type=r/0.parquet": encode_parquet(create_table([("007", "7"), ("a", "b")], ("src", "dst"))),
            "type=s/0.parquet": encode_parquet(create_table([("2020-01-01", "München")], ("src", "dst"))),
        },
        "",
    ),
    "partition named like a split": (
        {
            "mode=by_train/0.parquet": encode_parquet(create_table(TRIPLES[:1])),
            "mode=by_road/0.parquet": encode_parquet(create_table(TRIPLES[1:])),
        },
        "",
    ),
    "polars Categorical": (
        pa.table(
            {
                role: pa.DictionaryArray.from_arrays(
                    pa.array([0, 1, 2], pa.uint32()), pa.array(names, pa.string_view())
                )
                for role, names in create_table().to_pydict().items()
            }
        ),
        "",
    ),
}


@pytest.mark.parametrize("use_small_buffers", [False, True])
@pytest.mark.parametrize("case", SINGLE_SPLIT_SOURCES)
def test_format_gives_the_triples_of_the_plain_file(prepare_source, request, case, use_small_buffers):
    if use_small_buffers:
        request.getfixturevalue("small_buffers")
    source, name = SINGLE_SPLIT_SOURCES[case]
    assert read_named_triples(prepare_source(source, name=name)) == TRIPLES


SPLIT_FILES = {"train.txt": TSV, "test.txt": TEST_TSV}
SOURCES_WITH_SPLITS = {
    "zip": encode_zip(SPLIT_FILES),
    "zip of a directory": encode_zip({"g\\train.jsonl": JSON_LINES, "g\\test.parquet": TEST_PARQUET}),
    "zip of LibKGE": encode_zip({f"g/{name}": text for name, text in LIBKGE_FILES.items()}),
    "zipped splits": {"train.tsv.zip": encode_zip({"train.tsv": TSV}), "test.txt.xz": lzma.compress(TEST_TSV.encode())},
    "LibKGE": LIBKGE_FILES,
    "LibKGE beside its text files": LIBKGE_FILES | SPLIT_FILES,
    "Hugging Face": {
        "README.md": "# Graph",
        ".gitattributes": "",
        "data/train-00000-of-00001.parquet": PARQUET,
        "data/test-00000-of-00001-0a1b2c.parquet": TEST_PARQUET,
    },
    "Hugging Face configuration": {
        "load.py": "",
        "default/train/0000.parquet": PARQUET,
        "default/test/0000.parquet": TEST_PARQUET,
    },
    "split partitions": {"split=train/0.parquet": PARQUET, "split=test/0.parquet": TEST_PARQUET},
    "unrelated files": SPLIT_FILES
    | dict.fromkeys(
        ["test_negatives.txt", "train.py", "train.pkl", "train.txt.xz", "latest.txt", "test_run/run.json"], "x"
    ),
}


@pytest.mark.parametrize("case", SOURCES_WITH_SPLITS)
def test_splits_are_found(prepare_source, case):
    dataset = prepare_source(SOURCES_WITH_SPLITS[case], name="g.zip")
    assert read_named_triples(dataset) == TRIPLES
    assert read_named_triples(dataset, "test") == TEST_TRIPLES


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
# case -> (source, pattern of the error message)
REJECTED_SOURCES = {
    "LFS pointer": ({"train.tsv.gz": LFS_POINTER}, "Git LFS pointer.*git lfs pull"),
    "LFS pointer for Parquet": ({"data/train-00000-of-00001.parquet": LFS_POINTER}, "Git LFS pointer"),
    "LFS pointer for zip": ({"train.zip": LFS_POINTER}, "Git LFS pointer"),
    "xlsx": ({"train.xlsx": encode_zip({"[Content_Types].xml": "", "xl/workbook.xml": ""})}, "Excel workbook"),
    "xlsx test split": ({"train.txt": TSV, "test.xlsx": encode_zip({"xl/workbook.xml": ""})}, "Excel workbook"),
    "pickle": (pickle.dumps(TRIPLES), "pickle"),
    "text pickle": ({"train.pkl": pickle.dumps(TRIPLES, 0)}, "pickle"),
    "npy": (encode_npy(), "NumPy"),
    "tar": (encode_tar(), "tar archive"),
    "7z": (b"7z\xbc\xaf\x27\x1c\0", "7z archive"),
    "Feather": (b"ARROW1\0\0", "Feather"),
    "JSON array of objects": (json.dumps(RECORDS, indent=1), "JSON array"),
    "JSON array of arrays": (json.dumps(TRIPLES), "JSON array"),
    "JSON arrays of ids": ("[1, 2, 3]\n[4, 5, 6]\n", "JSON array"),
    "JSON columns": (json.dumps(create_table().to_pydict()), "JSON document"),
    "indented JSON": (json.dumps({"edges": RECORDS}, indent=1), "JSON document"),
    "JSON-LD": ('{"@context": {}, "@id": "a"}', "JSON-LD"),
    "RDF/XML": ('<?xml version="1.0" ?>\n<rdf:RDF>\n', "RDF/XML"),
    "GraphML": ('<graphml xmlns="x">\n', "GraphML"),
    "HTML": ("\n<!DOCTYPE html>\n<html>\n", "HTML page"),
    "DOT": ("digraph G {\na -> b\n}\n", "Graphviz"),
    "invalid JSON line": (JSON_LINES + "\n{'head': 1}\n", "line 5: not JSON Lines"),
    "missing JSON key": (JSON_LINES + '\n{"head": "a", "relation": "r"}\n', "line 5: the tail is empty"),
    "nested JSON value": (JSON_LINES.replace('"b"', '["b"]'), "line 3: 'tail' is an object or an array"),
    "invalid Turtle": (TURTLE + "y:a x:b x:c .\n", "line 8: not Turtle"),
    "truncated xz": (lzma.compress(TSV.encode())[:-9], "cannot be read as xz"),
    "truncated zip": (encode_zip(SPLIT_FILES)[:-9], "cannot be read as zip"),
    "corrupt zip": (encode_zip(SPLIT_FILES, zipfile.ZIP_STORED).replace(b"007", b"008"), "cannot be read as zip"),
    "zip of two files": (encode_zip({"a.txt": TSV, "b.txt": TSV}), "no train file.*'a.txt', 'b.txt'"),
    "splits inside a split": ({"train.zip": encode_zip(SPLIT_FILES)}, "test.txt is named like the test split"),
    "partitioned text": ({"train/type=r/0.csv": "src,dst\na,b\n"}, "write the partitions as Parquet"),
    "relative prefix": ("@prefix : <#> .\n:a :r :b .\n", "declare a base IRI"),
    "missing shard": ({"train-00000-of-00002.parquet": PARQUET}, "has 2 shards, but the directory holds 1"),
    "two configurations": ({"a/train.txt": TSV, "b/train.txt": TSV}, "'a', 'b' each hold a train split"),
    "LibKGE without maps": ({"train.del": "0\t0\t1\n"}, "no entity_ids.del"),
    "LibKGE id": (LIBKGE_FILES | {"test.del": "0\t2\t1\n"}, "line 1: '2' is not an id in relation_ids.del"),
    "deletion vectors": (
        create_delta_table({"add": {"path": "new%20file.parquet", "deletionVector": {"cardinality": 1}}}),
        "Delta table with deletion vectors",
    ),
    "truncated Delta log": ({"0.parquet": PARQUET, f"_delta_log/{10:020}.json": ""}, "Delta table whose log"),
    "Delta partition": ({"split=train/0.parquet": PARQUET, "_delta_log/0.json": ""}, "part of a Delta table"),
    "Iceberg": ({"data/0.parquet": PARQUET, "metadata/v1.metadata.json": "{}"}, "Iceberg table"),
    "Hudi": ({"0.parquet": PARQUET, ".hoodie/hoodie.properties": ""}, "Hudi table"),
}


@pytest.mark.parametrize("case", REJECTED_SOURCES)
def test_unreadable_source_is_rejected_by_name(prepare_source, case):
    source, message = REJECTED_SOURCES[case]
    with pytest.raises(InputError, match=message):
        prepare_source(source)


@pytest.mark.parametrize(
    "name",
    ["train1.txt", "train_extra.txt", "train (1).txt", "trainB.tsv", "more_train.txt", "train.txt.1"],
)
def test_possible_part_of_a_split_is_rejected_and_the_advice_works(prepare_source, name):
    first_part = format_tsv(TRIPLES[:2])
    second_part = format_tsv(TRIPLES[2:])
    with pytest.raises(InputError, match="subdirectory named train"):
        prepare_source({"train.txt": first_part, name: second_part})
    assert read_named_triples(prepare_source({"train/train.txt": first_part, f"train/{name}": second_part})) == TRIPLES
    assert read_named_triples(prepare_source({"train.txt": first_part, f"_{name}": second_part})) == TRIPLES[:2]


@pytest.mark.parametrize("name", ['{"a": 1}', '["a", "b"]', "<!DOCTYPE html>", "[1, 2]"])
def test_tsv_name_may_look_like_another_format(prepare_source, name):
    assert read_named_triples(prepare_source(f"{name}\tr\tb\n")) == [(name, "r", "b")]


@pytest.mark.parametrize("number", ["12", "1.10", "1e5", "123456789012345678901234567890", "true"])
def test_json_value_keeps_its_spelling(prepare_source, number):
    dataset = prepare_source(f'{{"head": {number}, "relation": "r", "tail": "b"}}\n')
    assert read_named_triples(dataset) == [(number, "r", "b")]


def test_unlabelled_turtle_nodes_have_reproducible_distinct_names(prepare_source):
    label = "_:" + "ab" * 16
    files = {"train.ttl": f"<a> <r> [ <s> <b> ], {label} .\n", "test.ttl": "<b> <r> [] .\n"}
    dataset = prepare_source(files)
    assert dataset.entity_count == 5
    assert ("a", "r", label) in read_named_triples(dataset)
    assert dataset.fingerprint == prepare_source(files).fingerprint


def test_base_iri_resolves_relative_prefixes(prepare_source):
    dataset = prepare_source("@base <http://x/> .\n@prefix : <#> .\n:a :r :b .\n")
    assert read_named_triples(dataset) == [("http://x/#a", "http://x/#r", "http://x/#b")]


def test_uuid_columns_are_read_in_canonical_form(prepare_source):
    identifier = uuid.UUID("00010203-0405-0607-0809-0a0b0c0d0eff")
    table = pa.table({"head": pa.array([identifier.bytes], pa.uuid()), "relation": ["r"], "tail": ["b"]})
    assert read_named_triples(prepare_source(encode_parquet(table))) == [(str(identifier), "r", "b")]


@pytest.mark.parametrize(
    "contents", [JSON_LINES.encode(), TURTLE.encode(), NQUADS.encode(), encode_zip({"pairs.parquet": PARQUET})]
)
def test_pairs_are_read_from_every_format(tmp_path, contents):
    (tmp_path / "pairs").write_bytes(contents)
    pairs = read_records(tmp_path / "pairs", PAIR_SCHEMA, ReadOptions())
    assert pairs.to_pylist() == [{"head": head, "tail": tail} for head, _, tail in TRIPLES]


def test_scores_are_read_from_json_lines(tmp_path):
    (tmp_path / "scores").write_text(format_json_lines([RECORDS[0] | {"score": 1}, RECORDS[1] | {"score": -0.5}]))
    assert read_records(tmp_path / "scores", TEXT_SCORE_SCHEMA, ReadOptions())["score"].to_pylist() == [1, -0.5]


def test_rdf_is_rejected_for_mentions(tmp_path):
    (tmp_path / "mentions").write_text(TURTLE)
    with pytest.raises(InputError, match="RDF, which has no text column"):
        read_records(tmp_path / "mentions", MENTION_SCHEMA, ReadOptions())
