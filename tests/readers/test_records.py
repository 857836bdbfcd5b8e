"""Pairs, mentions and text scores, which use the same readers as triples."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.entity_pairs import EntityPairSet
from bigkge.readers.schema import MENTION_SCHEMA, PAIR_SCHEMA, TEXT_SCORE_SCHEMA
from bigkge.readers.sources import read_records
from bigkge.utils.arrays import create_string_array


@pytest.fixture
def read_rows(tmp_path):
    """A function that writes text, or a table as Parquet, and reads it back as a list of tuples."""

    def write_and_read(contents, schema, **options):
        path = tmp_path / "records"
        if isinstance(contents, pa.Table):
            pq.write_table(contents, path)
        else:
            path.write_bytes(contents.encode())
        table = read_records(path, schema, ReadOptions(**options))
        assert table.column_names == list(schema.roles)
        return [tuple(row.values()) for row in table.to_pylist()]

    return write_and_read


def create_score_table(scores):
    names = ["a"] * len(scores)
    return pa.table({"head": names, "relation": names, "tail": names, "score": scores})


@pytest.mark.parametrize(
    "contents",
    [
        "NA\tr\t007\t-1.5\nb c\tr\td\t2e0\n",
        "\ufeffNA,r,007,-1.5\r\n\r\nb c,r,d,2\r\n",
        'Scores of March\n\nScore;Object;note;Predicate;Subject\n-1.5;007;x;r;NA\n+2;d;y;r;"b c"\n',
        pa.table({"score": [-1.5, 2], "head": ["NA", "b c"], "relation": ["r", "r"], "tail": ["007", "d"]}),
    ],
    ids=["TSV", "CSV", "title and header", "Parquet"],
)
def test_every_format_gives_the_same_scores(read_rows, contents):
    assert read_rows(contents, TEXT_SCORE_SCHEMA) == [("NA", "r", "007", -1.5), ("b c", "r", "d", 2)]


@pytest.mark.parametrize(
    ("text", "schema", "expected_row"),
    [
        ("New York,USA\n", PAIR_SCHEMA, ("New York", "USA")),
        ("<a> <b>\n", PAIR_SCHEMA, ("<a>", "<b>")),
        ("a,b,was born in\n", MENTION_SCHEMA, ("a", "b", "was born in")),
        ("a;b;one, two, three, four\n", MENTION_SCHEMA, ("a", "b", "one, two, three, four")),
        ("Sentence,tail,head\nwas born in,b,a\n", MENTION_SCHEMA, ("a", "b", "was born in")),
        ("head,relation,tail,label\na,r,b,maybe\n", PAIR_SCHEMA, ("a", "b")),
    ],
)
def test_separator_and_columns_are_detected_for_the_schema(read_rows, text, schema, expected_row):
    assert read_rows(text, schema) == [expected_row]


def test_separator_flag_applies_to_pairs(read_rows):
    with pytest.raises(InputError, match="by comma or by semicolon; give --separator comma"):
        read_rows("a,b;c\n", PAIR_SCHEMA)
    assert read_rows("a,b;c\n", PAIR_SCHEMA, separator="semicolon") == [("a,b", "c")]


def test_separator_flag_that_does_not_fit_pairs_is_not_applied(read_rows):
    assert read_rows("a,b\n", PAIR_SCHEMA, separator="|") == [("a", "b")]


@pytest.mark.parametrize(("text", "expected"), [("1e+002", 100), ("1.5E-003", 0.0015), (" .5 ", 0.5), ("+2.", 2)])
def test_score_spellings(read_rows, text, expected):
    assert read_rows(f"a\tr\tb\t{text}\n", TEXT_SCORE_SCHEMA) == [("a", "r", "b", expected)]


def test_columns_flag_does_not_apply_to_pairs(read_rows):
    assert read_rows("a\tb\n", PAIR_SCHEMA, columns="2,3,1") == [("a", "b")]


@pytest.mark.parametrize(
    "scores",
    [pa.array([0.1, 3], pa.float32()), pa.array([1e200, 5e-324]), pa.array([-7, 2])],
    ids=["float32", "float64", "int64"],
)
def test_parquet_scores_keep_their_exact_values(read_rows, scores):
    rows = read_rows(create_score_table(scores), TEXT_SCORE_SCHEMA)
    assert [score for *_, score in rows] == scores.to_pylist()


@pytest.mark.parametrize(
    ("contents", "schema", "message"),
    [
        ("", TEXT_SCORE_SCHEMA, "contains no rows"),
        ("a\tr\tb\n", TEXT_SCORE_SCHEMA, "line 1: expected 4 tab-separated fields, found 3.*missing: score"),
        ("a\tr\tb\t1\na\tr\tb\t2\na\tr\t3\n", TEXT_SCORE_SCHEMA, "line 3: expected 4"),
        ("a\tr\tb\t1\n\na\tr\tb\tnan\n", TEXT_SCORE_SCHEMA, "line 3: the score 'nan'"),
        ("a\tr\tb\t1e999\n", TEXT_SCORE_SCHEMA, "line 1: the score '1e999'"),
        ("a;r;b;1,5\n", TEXT_SCORE_SCHEMA, "line 1: the score '1,5'"),
        ("a\tr\tb\t1\na\tr\tb\t\n", TEXT_SCORE_SCHEMA, "line 2: the score is empty"),
        ("a\t\tb\t1\n", TEXT_SCORE_SCHEMA, "line 1: the relation is empty"),
        (create_score_table([1.0, float("nan")]), TEXT_SCORE_SCHEMA, "row 2: the score 'nan'"),
        (create_score_table([1.0, float("-inf")]), TEXT_SCORE_SCHEMA, "row 2: the score '-inf'"),
        (create_score_table([1.0, None]), TEXT_SCORE_SCHEMA, "row 2: the score is empty"),
        ("a\tr\tb\n", PAIR_SCHEMA, "line 1: expected head, tail, or a header that names them; found 3 columns"),
        ("My pairs\na, b\nc, d\n", PAIR_SCHEMA, "line 1: expected 2 fields, .*if the line is a title"),
        ("a;b;one, two, three\n", MENTION_SCHEMA, "could be separated by comma or by semicolon"),
        ("head,Head,tail\n", PAIR_SCHEMA, "'head', 'Head' could each be the head$"),
        (pa.table({"head": [1.0], "tail": ["b"]}), PAIR_SCHEMA, "column 'head' has the type double"),
        (pa.table({"head": ["a"], "relation": ["r"]}), PAIR_SCHEMA, "expected head, tail, or a header"),
    ],
)
def test_invalid_records_are_rejected_with_location_and_cause(read_rows, contents, schema, message):
    with pytest.raises(InputError, match=message):
        read_rows(contents, schema)


NAMES = st.text("a 1", min_size=1, max_size=4)
PAIR_LISTS = st.lists(st.tuples(NAMES, NAMES), min_size=1)


def create_pair_columns(pairs):
    return [create_string_array(names) for names in zip(*pairs, strict=True)]


@given(members=PAIR_LISTS, other_pairs=PAIR_LISTS)
@example(members=[("a a", "1")], other_pairs=[("a", "a 1"), ("1", "a a")])
def test_pair_set_contains_exactly_its_pairs_in_either_direction(members, other_pairs):
    pair_set = EntityPairSet(pa.table(create_pair_columns(members), names=["head", "tail"]))
    queries = members + other_pairs
    expected = [(head, tail) in members or (tail, head) in members for head, tail in queries]
    assert pair_set.contains_pairs(*create_pair_columns(queries)).tolist() == expected
