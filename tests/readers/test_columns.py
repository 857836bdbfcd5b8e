"""Headers, column roles, separators and comments: a file gives the clean result, or a message whose flag does."""

import re
import shlex
from argparse import ArgumentParser

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigkge.cli.arguments import add_read_flags, get_read_options
from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.batch import EDGE_LIST_RELATION, ReadReport
from bigkge.readers.sources import iterate_batches, open_single_split
from tests.support.graphs import read_named_triples

TOWNS = ["Aa", "Bex", "Chur", "Davos", "Elm", "Flims", "Genf", "Horw", "Ins", "Jona", "Kriens", "Leuk"]
ROADS = [(town, "road_to", TOWNS[(5 * index + 1) % len(TOWNS)]) for index, town in enumerate(TOWNS)]
TRIPLES = [(town, "in_region", "East" if index % 2 else "West") for index, town in enumerate(TOWNS)] + ROADS


def format_rows(template, rows=TRIPLES):
    """`template` may contain {h}, {r}, {t} and the row's {index}."""
    lines = [template.format(h=h, r=r, t=t, index=index) for index, (h, r, t) in enumerate(rows)]
    return "\n".join(lines) + "\n"


def parse_suggested_options(error):
    """Return the options of the first flags that the message spells out."""
    flags = re.search(r"--(?:header(?: --columns [\d,]*\d)?|columns [\d,]*\d|drop-incomplete)", str(error))[0]
    parser = ArgumentParser()
    add_read_flags(parser)
    return vars(get_read_options(parser.parse_args(shlex.split(flags))))


CSV_TEXT = format_rows("{h},{r},{t}")
TSV_TEXT = format_rows("{h}\t{r}\t{t}")
SWAPPED_CSV_TEXT = format_rows("{h},{t},{r}")
# header -> template of the rows
HEADERS = {
    "head_id:token\trelation_id:token\ttail_id:token": "{h}\t{r}\t{t}",
    "id\tnode1\tlabel\tnode2\tnode1;label": "e{index}\t{h}\t{r}\t{t}\tx",
    "subject\tobject\tpredicate\trelation\tsource": "{h}\t{t}\t{r}\tRO:1\tdb",
    ":START_ID(Town),:END_ID,:TYPE,since:int": "{h},{t},{r},1990",
    "source interaction target": "{h} {r} {t}",
    "relation,display_relation,x_id,x_type,x_name,y_id,y_type,y_name": "{r},d,{h},a,b,{t},a,b",
    "tailEntity,relationType,headEntity": "{t},{r},{h}",
    "h,t,r": "{h},{t},{r}",
    "?s\t?p\t?o": "{h}\t{r}\t{t}",
    "Quelle;Ziel;Beziehung": "{h};{t};{r}",
    "头实体,尾实体,关系": "{h},{t},{r}",
    "sujet|prédicat|objet": "{h}|{r}|{t}",
    "from,to,how,weight": "{h},{t},{r},0.5",
    "town,place,relation": "{h},{t},{r}",
    ",0,1,2": "{index},{h},{r},{t}",
    ",town,how,place": "{index},{h},{r},{t}",
    "subject,predicate,value": "{h},{r},{t}",
    "Source,Target,Type,Id,Label,Weight": "{h},{t},Directed,{index},{r},1",
    "V1,V2,V3": "{h},{r},{t}",
    '"src"\t"dst"\t"type"': '"{h}"\t"{t}"\t"{r}"',
}


@pytest.mark.parametrize("header", HEADERS)
def test_header_gives_the_roles(prepare_source, header):
    dataset = prepare_source(f"{header}\n{format_rows(HEADERS[header])}")
    assert read_named_triples(dataset) == sorted(TRIPLES)
    assert dataset.manifest.dropped == {"header lines": 1}


READABLE_INPUTS = {
    "title": ("Roads\n\nfrom,to,type\n" + SWAPPED_CSV_TEXT, {}),
    "comments": ('# "roads, and regions\n%\n\n# my graph\n' + format_rows("{h} {r} {t}"), {}),
    "comment with commas": ("# towns, roads, regions\n" + CSV_TEXT, {}),
    "header in a comment": ("# v2\n# head, tail, relation\n" + format_rows("{h}\t{t}\t{r}"), {}),
    "Excel hint": ("sep=;\r\n" + format_rows("{h};{r};{t}"), {}),
    "colons": (format_rows("{h}:{r}:{t}"), {}),
    "control characters": (format_rows("{h}\x01{r}\x01{t}"), {}),
    "padded pipes": (format_rows("{h} | {r} | {t}"), {}),
    "non-ASCII separator": (format_rows('"{h}"§{r}§{t}'), {"separator": "§"}),
    "caret": (format_rows('"{h}"^{r}^{t}'), {"separator": "^"}),
    "quoted between tabs": (format_rows('"{h}"\t"{r}"\t"{t}"'), {}),
    "quoted between spaces": (format_rows('"{h}" "{r}" "{t}"'), {}),
    "no-break spaces": (format_rows("{h}\xa0\t{r}\t {t}"), {}),
    "numbers and a header": ("source,target,type\n" + SWAPPED_CSV_TEXT, {"columns": "1,3,2"}),
    "table": (pa.table(list(zip(*TRIPLES, strict=True))[::-1], names=[":END_ID", ":TYPE", ":START_ID"]), {}),
}


@pytest.mark.parametrize("case", READABLE_INPUTS)
def test_input_gives_the_clean_triples(prepare_source, case):
    source, options = READABLE_INPUTS[case]
    assert read_named_triples(prepare_source(source, **options)) == sorted(TRIPLES)


# case -> (source, pattern of the error message)
AMBIGUOUS_INPUTS = {
    "unknown header": ("Wer,Wie,Wo\n" + CSV_TEXT, "may be a header"),
    "unknown header, other order": ("Wer,Wo,Wie\n" + SWAPPED_CSV_TEXT, "may be a header"),
    "unknown header after #": ("#Wer,Wie,Wo\n" + CSV_TEXT, "may be a header"),
    "provenance": ("town,relation,target,source\n" + format_rows("{h},{r},{t},atlas"), "columns are ambiguous"),
    "period": ("town,relation,place,start,end\n" + format_rows("{h},{r},{t},1990,2000"), "columns are ambiguous"),
    "late JSON label": (
        format_rows('{{"head": "{h}", "relation": "{r}", "tail": "{t}"}}') * 50
        + '{"head": "Aa", "relation": "road_to", "tail": "Bex", "label": 0}\n',
        "line 1201: the key 'label' is absent",
    ),
    "relation last": (SWAPPED_CSV_TEXT, "column 2 looks like entities"),
    "relation first": (format_rows("{r},{h},{t}"), "column 2 looks like entities"),
    "table": (pa.table([*zip(*[(h, t, r) for h, r, t in TRIPLES], strict=True)], names=list("abc")), "looks like"),
    "flags": (TSV_TEXT.replace("\n", "\t1\n").replace("West\t1", "West\t0"), "would drop training rows"),
    "dates": (format_rows("{h},{t},{r},2020-01-{index}"), "unknown label"),
    "row numbers": (format_rows("{index},{h},{r},{t}"), "unknown label"),
    "qualifiers": (TSV_TEXT.replace("East\n", "East\tsince\t1990\n"), "line 2: expected 3"),
    "qualifiers in the first row": (TSV_TEXT.replace("West\n", "West\tsince\t1990\n"), "found 5 columns"),
    "title": ("Roads\n" + TSV_TEXT, "if the line is a title"),
    "empty cell": (CSV_TEXT + "Aa,road_to,\n", "line 25: the tail is empty"),
    "missing cell": (CSV_TEXT + "Aa,road_to\n", "line 25: expected 3"),
    "two ids": ("x_index,x_id,relation,y_index,y_id\n" + format_rows("{h},1,{r},{t},2"), "could each be the head"),
    "text named label": ("src,dst,type,label\n" + format_rows("{h},{t},{r},text"), "unknown label"),
}


@pytest.mark.parametrize("case", AMBIGUOUS_INPUTS)
def test_suggested_flag_gives_the_clean_triples(prepare_source, case):
    source, message = AMBIGUOUS_INPUTS[case]
    with pytest.raises(InputError, match=message) as error:
        prepare_source(source)
    assert read_named_triples(prepare_source(source, **parse_suggested_options(error.value))) == sorted(TRIPLES)


HEADERLESS_GRAPHS = {
    "one row": [("alice", "knows", "bob")],
    "one row of header words": [("start", "before", "end")],
    "header words recur": [("source", "feeds", "target"), ("a", "feeds", "b")],
    "numbered nodes": [("node1", "link", "node2"), ("node3", "link", "node4")],
    "ids": [("0", "1", "2"), ("3", "0", "4"), ("5", "0", "3")],
    "hashtags": [("#a", "near", "#b"), ("#c", "near", "d"), ("d", "near", "#a")],
    "only hashtags": [("#a", "near", "#b")],
    "sparse": [(f"{town}x", f"{town}y", f"{town}z") for town in TOWNS],
    "rare first relation": [("Aa", "capital_of", "Land"), *TRIPLES],
    "numbered relations": [("entity_1", "relation_1", "entity_2"), ("entity_3", "relation_2", "entity_4")],
    "few tails": [(f"Q{index}", f"P{index % 40}", f"T{index % 6}") for index in range(200)],
    "few heads": [(f"Q{index % 2}", f"P{index % 40}", f"T{index}") for index in range(200)],
    "sorted ids": [(str(index // 100), str(index % 40), str(5 * index + 4)) for index in range(300)],
    "star": [("Aa", f"property{index}", f"value{index % 3}") for index in range(10)],
    "one head": [("Aa", f"property{index}", f"value{index}") for index in range(40)],
    "more relations than entities": [(TOWNS[index % 3], f"r{index}", TOWNS[index % 4]) for index in range(40)],
}


@pytest.mark.parametrize("case", HEADERLESS_GRAPHS)
def test_every_row_of_a_headerless_file_is_read(prepare_source, case):
    rows = HEADERLESS_GRAPHS[case]
    assert read_named_triples(prepare_source(format_rows("{h} {r} {t}", rows))) == sorted(rows)


def test_distinct_second_column_beside_a_repeating_third_is_rejected(prepare_source):
    rows = [(town, f"r{index % 6}", f"{town}Land") for index, town in enumerate(TOWNS)]
    with pytest.raises(InputError, match="give --columns 1,3,2"):
        prepare_source(format_rows("{h} {t} {r}", rows))


def test_copies_of_one_row_are_not_a_header(prepare_source):
    assert read_named_triples(prepare_source("7\tr\t007\n" * 30)) == [("7", "r", "007")]


def test_no_header_flag_reads_header_words_as_a_triple(prepare_source):
    dataset = prepare_source("head,relation,tail\n" + CSV_TEXT, header=False)
    assert read_named_triples(dataset) == sorted([("head", "relation", "tail"), *TRIPLES])


def test_row_that_equals_a_numeric_header_is_kept(prepare_source):
    assert read_named_triples(prepare_source(",0,1,2\n0,0,1,2\n")) == [("0", "1", "2")]


def test_separator_that_fits_every_line_beats_white_space(prepare_source):
    assert read_named_triples(prepare_source("New York|is in|USA\n")) == [("New York", "is in", "USA")]


def test_no_strip_keeps_white_space(prepare_source):
    assert read_named_triples(prepare_source("a \tr\ta\n", strip=False)) == [("a ", "r", "a")]


def test_incomplete_rows_are_counted(prepare_source):
    dataset = prepare_source(CSV_TEXT + "Aa,,Bex\nAa\n", drop_incomplete=True)
    assert dataset.manifest.dropped == {"rows with an empty name": 2}


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("", "{h} {t}"),
        ("# Nodes: 12\n# FromNodeId\tToNodeId\n", "{h}\t{t}"),
        ("target,source,weight\n", "{t},{h},0.5"),
    ],
)
def test_edge_list_gets_one_relation(prepare_source, header, template):
    dataset = prepare_source(header + format_rows(template, ROADS))
    assert read_named_triples(dataset) == [(head, EDGE_LIST_RELATION, tail) for head, _, tail in ROADS]


def test_edge_list_is_not_mixed_with_triples(prepare_source, tmp_path):
    with pytest.raises(InputError, match="others have only two columns"):
        prepare_source({"train.txt": TSV_TEXT, "test.txt": "Aa\tBex\n"})
    path = tmp_path / "pairs.tsv"
    path.write_text("Aa\tBex\n")
    with pytest.raises(InputError, match="found only a head and a tail"):
        list(iterate_batches(open_single_split(path), ReadOptions(), ReadReport()))


def test_partition_column_is_not_mapped_by_position(prepare_source, tmp_path):
    directory = tmp_path / "table" / "how=road_to"
    directory.mkdir(parents=True)
    pq.write_table(pa.table({"town": ["Aa"], "place": ["Bex"]}), directory / "0.parquet")
    with pytest.raises(InputError, match="--columns") as error:
        prepare_source(directory.parent)
    dataset = prepare_source(directory.parent, **parse_suggested_options(error.value))
    assert read_named_triples(dataset) == [("Aa", "road_to", "Bex")]


@pytest.mark.parametrize(
    ("source", "pairs_text", "options"),
    [
        (format_rows('"{h}"\t{r}\t{t}'), '"Aa"\tBex\n', {"separator": "quoted-tab"}),
        ("Wer,Wie,Wo\n" + CSV_TEXT, "Aa,Bex\n", {"header": True}),
    ],
)
def test_excluded_pairs_are_read_with_the_flags_of_the_source(prepare_source, tmp_path, source, pairs_text, options):
    path = tmp_path / "pairs.txt"
    path.write_text(pairs_text)
    dataset = prepare_source(source, exclude_pairs=path, **options)
    assert set(TRIPLES) - set(read_named_triples(dataset)) == {("Aa", "road_to", "Bex")}


def test_first_row_with_unique_names_is_looked_up(tmp_path):
    path = tmp_path / "triples.tsv"
    path.write_text("zed\tlikes\tqux\n" + TSV_TEXT)
    (batch,) = iterate_batches(open_single_split(path), ReadOptions(), ReadReport())
    assert len(batch) == len(TRIPLES) + 1


def test_separator_inside_names_is_a_tie(prepare_source):
    rows = [(f"Gene|{index}", "binds", f"Drug|{index}") for index in range(3)]
    text = format_rows("{h} {r} {t}", rows)
    with pytest.raises(InputError, match="give --separator whitespace or"):
        prepare_source(text)
    assert read_named_triples(prepare_source(text, separator="whitespace")) == rows


@pytest.mark.parametrize(
    "rows", [[("a", "r", "New York City")], [("Ann", "was born in", "Rome"), ("Bob", "was born in", "Oslo")]]
)
def test_csv_with_two_spaces_in_each_line_is_read(prepare_source, rows):
    assert read_named_triples(prepare_source(format_rows("{h},{r},{t}", rows))) == rows


@pytest.mark.parametrize(
    "first_line", ["start,antonym,end", "drug,effect,disease", "Name,Property,Value", "人,做,物", "0,1,2"]
)
def test_ambiguous_first_row_needs_a_flag(prepare_source, first_line):
    rows = [("cat", "is_a", "pet"), ("dog", "is_a", "pet"), ("5", "1", "7")]
    source = {"train.csv": f"{first_line}\n{format_rows('{h},{r},{t}', rows)}"}
    with pytest.raises(InputError, match="may be a header"):
        prepare_source(source)
    assert read_named_triples(prepare_source(source, header=True)) == sorted(rows)
    assert read_named_triples(prepare_source(source, header=False)) == sorted([tuple(first_line.split(",")), *rows])


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ('"V1" "V2" "V3"', '"{number}" "{h}" "{r}" "{t}"'),
        ('"head" "tail" "relation"', '"row{number}" "{h}" "{t}" "{r}"'),
        ("head\trelation\ttail", "{number}\t{h}\t{r}\t{t}"),
    ],
)
def test_row_names_without_a_header_field_are_skipped(prepare_source, header, template):
    lines = [template.format(number=number, h=h, r=r, t=t) for number, (h, r, t) in enumerate(TRIPLES, 1)]
    assert read_named_triples(prepare_source("\n".join([header, *lines]))) == sorted(TRIPLES)


def test_cytoscape_edge_table_is_rejected_by_name(prepare_source):
    with pytest.raises(InputError, match="Cytoscape edge table"):
        prepare_source("SUID,interaction,name,shared interaction,shared name\n1,pp,a (pp) b,pp,a (pp) b\n")


def test_space_separator_is_named_in_messages(prepare_source):
    with pytest.raises(InputError, match="expected 3 space-separated fields"):
        prepare_source(format_rows('"{h}" "{r}" "{t}"') + '"Aa" "Bex"\n')


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("", "{h} {t} 0.{index}"),
        ("protein1 protein2 combined_score\n", "{h} {t} {index}"),
        ("user_id:token\titem_id:token\trating:float\ttimestamp:float\n", "{h}\t{t}\t3\t{index}"),
    ],
)
def test_weights_are_not_suggested_as_the_relation(prepare_source, header, template):
    text = header + format_rows(template, ROADS)
    with pytest.raises(InputError, match=r"--columns 1,2 ") as error:
        prepare_source(text)
    dataset = prepare_source(text, **parse_suggested_options(error.value))
    assert read_named_triples(dataset) == [(head, EDGE_LIST_RELATION, tail) for head, _, tail in ROADS]


@pytest.mark.parametrize("text", ["a pp b c\nb pp c d\n", "a pp b\nb pp c d a\n"])
def test_sif_with_several_targets_is_rejected_by_name(prepare_source, tmp_path, text):
    path = tmp_path / "network.sif"
    path.write_text(text)
    with pytest.raises(InputError, match="a SIF line with several targets"):
        prepare_source(path)
