import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigkge.errors import InputError
from bigkge.readers.labels import read_labels
from bigkge.storage.labels import Labels
from bigkge.utils.arrays import create_string_array

EXPECTED = {"Q42": "Douglas Adams", "Q61": 'Washington, "D.C." é'}
QUOTED = '"Washington, ""D.C."" é"'
TSV = 'Q42\tDouglas Adams\nQ61\tWashington, "D.C." é\n'
RECORDS = [{"kind": "x", "label": label, "id": name} for name, label in EXPECTED.items()]
FILES = {
    "plain.tsv": TSV,
    "compressed.tsv.gz": gzip.compress(TSV.encode()),
    "excel-unicode.txt": TSV.replace("\n", "\r\n").encode("utf-16"),
    "aliases.txt": 'Q42\tDouglas Adams\tDNA\tD. Adams\nQ7\nQ8\t\n\nQ61\tWashington, "D.C." é\tDC\nQ42\tlater',
    "comment.tsv": "# names and labels\n" + TSV,
    "spaces.txt": TSV.replace("\t", "  "),
    "unknown-header.tsv": "thing\twords\n" + TSV,
    "pandas.tsv": f"\tid\tname\n0\tQ42\tDouglas Adams\n1\tQ61\t{QUOTED}\n",
    "pandas-unknown-header.csv": f",0,1\n0,Q42,Douglas Adams\n1,Q61,{QUOTED}\n",
    "r.tsv": f'"id"\t"label"\n"Q42"\t"Douglas Adams"\n"Q61"\t{QUOTED}\n',
    "excel.csv": f"\ufeffsep=;\r\nName;ID\r\nDouglas Adams;Q42\r\n{QUOTED};Q61\r\n",
    "sparql.csv": f'item,itemDescription,itemLabel\nQ42,writer,"Douglas\nAdams"\nQ61,city,{QUOTED}\n',
    "nodes.csv": f"node_index,node_id,node_type,node_name\n0,Q42,x, Douglas Adams \n1,Q61,y,{QUOTED}\n",
    "mapping.json": json.dumps(EXPECTED | {"Q7": None}, indent=2),
    "nested.json": json.dumps({name: {"description": "x", "label": label} for name, label in EXPECTED.items()}),
    "aliases.json": json.dumps({name: [label, "x"] for name, label in EXPECTED.items()}),
    "array.json": json.dumps(RECORDS),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "graph.ttl": "@prefix s: <http://www.w3.org/2000/01/rdf-schema#> .\n"
    '<Q42> s:label "Дуглас"@ru, "Douglas Adams"@en; s:comment "x" . <Q61> s:label "Washington, \\"D.C.\\" é" .',
}


def lookup_labels(path, names):
    return Labels(read_labels(path)).lookup_labels(create_string_array(names), "entity").to_pylist()


@pytest.mark.parametrize("file_name", FILES)
def test_layout_is_read(tmp_path, file_name):
    contents = FILES[file_name]
    path = tmp_path / file_name
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    assert lookup_labels(path, [*EXPECTED, "Q7", "Q8", "id"]) == [*EXPECTED.values(), None, None, None]


def test_parquet_with_integer_names_is_read_from_a_bucket(s3_bucket):
    file = io.BytesIO()
    pq.write_table(pa.table({"title": ["one", None], "movie_id": [1, 2]}), file)
    s3_bucket.put_objects({"labels.parquet": file.getvalue()})
    assert lookup_labels(s3_bucket.path / "labels.parquet", ["1", "2"]) == ["one", None]


@given(labels=st.lists(st.text('a,;|" é', max_size=8).map(lambda text: f"{text}z".lstrip()), min_size=1, max_size=5))
def test_labels_written_by_the_csv_module_are_recovered(tmp_path, labels):
    names = [f"Q{index}" for index in range(len(labels))]
    for delimiter in ",;\t":
        with (tmp_path / "labels.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(zip(names, labels, strict=True))
        assert lookup_labels(tmp_path / "labels.csv", names) == labels


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "no row with both a name and a label"),
        (b"Q1\nQ2\n", "expected a name and a label, found 'Q1'"),
        (b"Q1\tone\nQ2\tcaf\xe9\n", "line 2: this is not UTF-8"),
        (b'Q1,one\nQ2,"two\nQ3,three\n', "line 2: a field opens with a quote"),
        (b'{"Q1": "one",\n}', "not JSON"),
        (b"<!DOCTYPE html>\n<html>", "an HTML page"),
        (b"\x80\x04}", "a Python pickle"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, contents, message):
    (tmp_path / "labels").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / "labels")
