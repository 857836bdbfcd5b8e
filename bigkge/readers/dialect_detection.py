"""Detection of a delimited text file's separator and quoting, from its first rows."""

import re
import shlex
from collections import Counter
from typing import NamedTuple

from bigkge.errors import InputError
from bigkge.readers.column_mapping import EDGE_LIST_ROLES
from bigkge.readers.dialect import QUOTED_SPACE, QUOTED_TAB, TAB, WHITESPACE, Dialect, TextRow, trim_fields
from bigkge.readers.header_matching import match_header
from bigkge.readers.input_file import InputFile
from bigkge.readers.text_blocks import TextBlock, strip_compression_suffix
from bigkge.utils.formatting import escape_control_characters, format_location

SAMPLE_BYTES = 1 << 16
HEADER_SEARCH_ROWS = 10  # blank rows are not counted
COMMON_SEPARATORS = ("tab", "comma", "semicolon", "|")
# Any other symbol is tried only if those do not fit, except these, which occur in too many names.
RARE_SEPARATOR_PATTERN = re.compile(r"""[^\w\s"'.,;|()<>\[\]{}-]|[\x1c-\x1f]""")
QUOTED_FIELD_PATTERN = re.compile(r'"(?:[^"]|"")*"')
NUMBER_PATTERN = re.compile(r"[-+.\deE]*")

DialectSamples = dict[Dialect, list[TextRow]]  # the first rows, as each candidate dialect splits them


class DialectScore(NamedTuple):
    """How well a dialect fits a sample. Later fields break ties."""

    consistent_row_fraction: float
    is_preferred: bool
    field_count_fit: int


def detect_dialect(file: InputFile, block: TextBlock, hinted_separator: str | None) -> Dialect:
    separator = file.options.separator or hinted_separator
    if separator:
        dialect = _detect_initial_space(Dialect.from_separator(separator), block)
        # One --separator covers all the files of a command, but it need not fit those that accompany the triples.
        is_fitting = _score_dialect(dialect, dialect.sample_rows(block), file).consistent_row_fraction > 0.5
        if file.schema.accepts_columns_flag or is_fitting:
            return dialect
    dialects = [_detect_initial_space(Dialect(name), block) for name in (*COMMON_SEPARATORS, "whitespace")]
    samples = {dialect: dialect.sample_rows(block) for dialect in dialects}
    dialect = _find_header_dialect(samples, file) or _select_dialect(file, block, samples)
    return _detect_quoting(dialect, block, file)


def report_dialect(file: InputFile, dialect: Dialect, rows: list[TextRow]) -> None:
    if dialect == TAB and any(re.fullmatch('".+"', text) for row in rows for text in row.fields):
        location = escape_control_characters(file.path)
        file.report.add_note(f"quotes in {location} are kept as part of the names; --separator quoted-tab removes them")


def _detect_initial_space(dialect: Dialect, block: TextBlock) -> Dialect:
    """Return `dialect`, with `skips_initial_space` if a space follows every comma or semicolon in the sample."""
    if dialect.separator_name not in ("comma", "semicolon"):
        return dialect
    unquoted_text = re.sub(rb'"[^"]*"', b"x", block.text[:SAMPLE_BYTES])
    following_bytes = re.findall(dialect.separator.encode() + rb"+([^,;\r\n])", unquoted_text)
    return Dialect(dialect.separator_name, skips_initial_space=set(following_bytes) == {b" "})


def _detect_quoting(dialect: Dialect, block: TextBlock, file: InputFile) -> Dialect:
    """Between tabs or spaces, quotes are part of the names, unless the header or every field of text has them."""
    if dialect.is_quoted:
        return dialect
    quoted_dialect = QUOTED_TAB if dialect == TAB else QUOTED_SPACE
    rows = dialect.sample_rows(block)
    for row in rows[:HEADER_SEARCH_ROWS]:
        if any(map(QUOTED_FIELD_PATTERN.fullmatch, row.fields)):
            names = [text.strip('"') for text in row.fields]
            match = match_header(names, file.schema)
            if file.column_mapper.is_certain_header(names) or (match and not match.deduced_roles):
                return quoted_dialect
    texts = [text for row in rows for text in row.fields if not NUMBER_PATTERN.fullmatch(text)]
    return quoted_dialect if texts and all(map(QUOTED_FIELD_PATTERN.fullmatch, texts)) else dialect


def _find_header_dialect(samples: DialectSamples, file: InputFile) -> Dialect | None:
    """Return the first dialect in which one of the first rows is certainly a header."""
    if file.options.header is False:
        return None
    for dialect, rows in samples.items():
        for index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
            if not file.column_mapper.is_certain_header(row.fields):
                continue
            # In a tab-separated file, "subject predicate object" may be a title or part of a name.
            matching_row_count = sum(len(later_row.fields) == len(row.fields) for later_row in rows[index:])
            if dialect != WHITESPACE or 2 * matching_row_count >= len(rows) - index:
                return dialect
    return None


def _select_dialect(file: InputFile, block: TextBlock, samples: DialectSamples) -> Dialect:
    """Return the dialect that splits the most rows into the same, valid number of fields. Reject a tie."""
    suffix = strip_compression_suffix(file.path).suffix
    scores = {dialect: _score_dialect(dialect, rows, file) for dialect, rows in samples.items()}
    separators = [dialect for dialect in samples if dialect != WHITESPACE]
    edge_list_dialects = [dialect for dialect, rows in samples.items() if _is_edge_list(rows, file)]
    tab_row_count = sum(len(row.fields) > 1 for row in samples[TAB])
    is_mostly_tabs = 2 * tab_row_count >= len(samples[TAB])
    whitespace_fraction = scores[WHITESPACE].consistent_row_fraction
    best_fraction = max(scores[dialect].consistent_row_fraction for dialect in separators)

    if is_mostly_tabs and suffix != ".csv":
        if TAB in edge_list_dialects and whitespace_fraction == 1 and suffix != ".tsv":
            raise _create_tie_error(file, block, TAB, WHITESPACE)
        return TAB
    # In a .csv or .tsv file, a row with too few fields would be accepted whenever one of its names contains a space.
    allows_whitespace = not is_mostly_tabs and suffix not in (".csv", ".tsv")
    if not file.schema.accepts_columns_flag:
        # A pair such as `New York,USA` also splits at white space, and so does the text of a mention.
        allows_whitespace = best_fraction <= 0.5
    if best_fraction < 1:
        fitting_dialects = [dialect for dialect in edge_list_dialects if dialect != WHITESPACE]
        if allows_whitespace and whitespace_fraction == 1 and scores[WHITESPACE].field_count_fit:
            fitting_dialects.append(WHITESPACE)
        elif not fitting_dialects:
            fitting_dialects = _find_rare_dialects(file, block, samples[TAB])
            if allows_whitespace and WHITESPACE in edge_list_dialects:
                fitting_dialects.insert(0, WHITESPACE)
        if len(fitting_dialects) > 1:
            raise _create_tie_error(file, block, fitting_dialects[0], fitting_dialects[1])
        if fitting_dialects:
            return fitting_dialects[0]
        if allows_whitespace:
            separators.append(WHITESPACE)

    best, second_best = sorted(separators, key=scores.__getitem__, reverse=True)[:2]
    if scores[best].consistent_row_fraction and scores[best] == scores[second_best]:
        raise _create_tie_error(file, block, best, second_best)
    is_contested = allows_whitespace and best != WHITESPACE and file.schema.accepts_columns_flag
    if is_contested and _may_be_inside_names(best, samples):
        raise _create_tie_error(file, block, WHITESPACE, best)
    return best


def _may_be_inside_names(dialect: Dialect, samples: DialectSamples) -> bool:
    """Return whether the separator may belong to the entities of white-space-separated triples: `G|1 binds D|7`."""
    separator = dialect.separator
    triples = [row.fields for row in samples[WHITESPACE]]
    if any(len(fields) != 3 or separator in fields[1] for fields in triples):
        return False
    if not any(separator in head and separator in tail for head, _, tail in triples):
        return False
    # In `Ann,was born in,Rome`, the relation recurs as often between the separators as between the spaces.
    relation_count = len({relation for _, relation, _ in triples})
    separated_relation_count = len({tuple(row.fields[1:2]) for row in samples[dialect]})
    return separated_relation_count > relation_count or relation_count == len(triples)


def _is_edge_list(rows: list[TextRow], file: InputFile) -> bool:
    field_counts = {len(trim_fields(row.fields)) for row in rows}
    return file.schema.accepts_edge_list and field_counts == {len(EDGE_LIST_ROLES)}


def _find_rare_dialects(file: InputFile, block: TextBlock, tab_rows: list[TextRow]) -> list[Dialect]:
    """Return the dialects of other symbols that split every row into the same, valid number of names."""
    symbols = set(RARE_SEPARATOR_PATTERN.findall("".join(tab_rows[0].fields))) if tab_rows else set()
    dialects = []
    for dialect in map(Dialect, sorted(symbols)):
        rows = dialect.sample_rows(block)
        score = _score_dialect(dialect, rows, file)
        if score.consistent_row_fraction == 1 and score.field_count_fit and all(all(row.fields) for row in rows):
            dialects.append(dialect)
    return dialects


def _score_dialect(dialect: Dialect, rows: list[TextRow], file: InputFile) -> DialectScore:
    schema = file.schema
    min_field_count = len(schema.required_roles)
    histogram = Counter(min(len(row.fields), max(min_field_count, len(trim_fields(row.fields)))) for row in rows)
    # Any sentence has many fields between spaces.
    allows_extra_fields = schema.accepts_columns_flag or dialect != WHITESPACE
    valid_bins = [
        (row_count, field_count)
        for field_count, row_count in histogram.items()
        if field_count >= min_field_count and (field_count <= len(schema.roles) or allows_extra_fields)
    ]
    if not valid_bins:
        # The dialect that lacks only one field gives the most useful message.
        return DialectScore(0, False, histogram[min_field_count - 1])
    row_count, field_count = max(valid_bins)
    # Breaks the tie with WHITESPACE, which also splits `a, r, b`. For other schemas, WHITESPACE is a fallback.
    is_preferred = dialect.skips_initial_space and schema.accepts_columns_flag
    return DialectScore(row_count / histogram.total(), is_preferred, field_count <= len(schema.roles))


def _create_tie_error(file: InputFile, block: TextBlock, first: Dialect, second: Dialect) -> InputError:
    first_name, second_name = (escape_control_characters(shlex.quote(item.separator_name)) for item in (first, second))
    return InputError(
        f"{format_location(file.path, block.first_line_number)}: the fields could be separated by {first_name} or by "
        f"{second_name}; give --separator {first_name} or --separator {second_name}"
    )
