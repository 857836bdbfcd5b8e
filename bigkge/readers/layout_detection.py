"""Detection of a delimited text file's comments, header and columns, from its first rows."""

import re
from collections import Counter
from functools import partial

from bigkge.errors import InputError
from bigkge.readers.batch import TRIPLE_ROLES
from bigkge.readers.column_checks import WEIGHT_PATTERN, are_weights, find_misplaced_relation, swap_relation
from bigkge.readers.column_mapping import ColumnIndices, format_columns_flag, format_mapping_flag
from bigkge.readers.dialect import (
    QUOTED_SPACE,
    QUOTED_TAB,
    SAMPLE_ROWS,
    SIF_SUFFIX,
    TAB,
    WHITESPACE,
    Dialect,
    FileLayout,
    TextRow,
    trim_fields,
)
from bigkge.readers.dialect_detection import HEADER_SEARCH_ROWS, detect_dialect, report_dialect
from bigkge.readers.header_detection import RowKind, Rows, classify_first_row, has_recurring_name
from bigkge.readers.header_matching import match_header
from bigkge.readers.header_words import are_generated_names, normalize_header_name
from bigkge.readers.input_file import InputFile
from bigkge.readers.preamble import split_preamble
from bigkge.readers.text_blocks import TextBlock, strip_compression_suffix
from bigkge.readers.validation import describe_unknown_label, is_label
from bigkge.utils.formatting import escape_control_characters, format_list, format_location

MIN_ROWS_FOR_ROW_NUMBERS = 3
CYTOSCAPE_EDGE_TABLE_NAMES = {"shared name", "shared interaction"}
GEPHI_EDGE_TYPES = ("directed", "undirected")  # Gephi's `Type` column has these, and its `Label` is the relation


def detect_layout(file: InputFile, first_block: TextBlock) -> FileLayout:
    preamble = split_preamble(first_block)
    dialect = detect_dialect(file, preamble.body, preamble.separator)
    layout = LayoutDetector(file, dialect, preamble.body).create_layout(preamble.marked_lines)
    if preamble.separator_line_number:
        layout.skipped_lines[preamble.separator_line_number] = "title lines"
    layout.allows_missing_fields = file.options.drop_incomplete
    report_dialect(file, layout.dialect, layout.dialect.sample_rows(preamble.body))
    return layout


class LayoutDetector:
    """Finds the layout of `body`, the first block of `file` without its preamble."""

    def __init__(self, file: InputFile, dialect: Dialect, body: TextBlock) -> None:
        self._file = file
        self._mapper = file.column_mapper
        self._dialect = dialect
        self._body = body
        self._suffix = strip_compression_suffix(file.path).suffix
        self._rows = dialect.sample_rows(body) or [TextRow(1, [""] * len(file.schema.required_roles))]
        field_counts = Counter(len(trim_fields(row.fields)) for row in self._rows)
        self._usual_field_count = max(field_counts, key=lambda field_count: (field_counts[field_count], field_count))

    def create_layout(self, marked_lines: list[TextBlock]) -> FileLayout:
        """`marked_lines` precede the body, and start with a comment marker."""
        marked_header = self._find_marked_header(marked_lines)
        comment_lines = [line for line in marked_lines if not self._is_marked_row(line)]
        has_row_names = self._has_row_names()
        if has_row_names:
            self._rows[0].fields.insert(0, "")
        header_index = 0 if has_row_names else self._find_certain_header()
        if header_index is None and marked_header is None and len(comment_lines) < len(marked_lines):
            marked_header = self._infer_marked_header(next(filter(self._is_marked_row, marked_lines)))
        if header_index is None and marked_header is None:
            header_index = self._infer_header()

        if header_index is not None:
            layout = self._create_layout_with_header(self._rows[header_index], self._rows[:header_index])
            comment_lines = marked_lines
            if has_row_names:
                layout.skipped_lines[self._rows[0].line_number] = "header lines"
        elif marked_header:
            layout = self._create_layout_with_header(marked_header, [])
            layout.skipped_lines[marked_header.line_number] = "header lines"
        else:
            layout = self._create_layout_without_header()
        self._validate_labels(layout, 0 if header_index is None else header_index + 1)
        for line in comment_lines:
            layout.skipped_lines.setdefault(line.first_line_number, "comment lines")
        return layout

    def _has_row_names(self) -> bool:
        """Return whether the first row is a header that omits the column of row names, as R's write.table does."""
        header, *rows = (row.fields for row in self._rows)
        if self._file.options.header is False or len(header) < 2 or {len(row) for row in rows} != {len(header) + 1}:
            return False
        row_names = [row[0] for row in rows]
        if len(set(row_names)) < len(rows) or not all(header) or not any(row[-1] for row in rows):
            return False
        are_row_numbers = row_names == [str(number) for number in range(1, len(rows) + 1)]
        is_quoted = self._dialect in (QUOTED_TAB, QUOTED_SPACE)
        is_header = self._file.options.header or match_header(header, self._file.schema) or are_generated_names(header)
        if is_quoted:
            return are_row_numbers or bool(is_header)
        # The header may instead omit a last column of labels.
        has_unnamed_labels = normalize_header_name(header[-1]) != "label" and all(is_label(row[-1]) for row in rows)
        return are_row_numbers and bool(is_header) and not has_unnamed_labels

    def _is_marked_row(self, line: TextBlock) -> bool:
        """Return whether `line` parses like the rows of the body, so that its marker is part of a name."""
        fields = trim_fields(self._dialect.sample_rows(line)[0].fields)
        if len(fields) != self._usual_field_count:
            return False
        # `# my graph` and `# towns, roads, regions` have three fields by coincidence.
        is_prose = line.text.lstrip(b"#%").startswith(b" ") and self._dialect not in (TAB, QUOTED_TAB)
        rows = self._sample_names(0, len(fields), SAMPLE_ROWS)
        return not is_prose or has_recurring_name([field.strip() for field in fields], rows)

    def _find_marked_header(self, marked_lines: list[TextBlock]) -> TextRow | None:
        """Return a header that is written as a comment, as in `# FromNodeId ToNodeId`."""
        if self._file.options.header is False:
            return None
        for line in reversed(marked_lines[-HEADER_SEARCH_ROWS:]):
            text = line.text.lstrip(b"#% ")
            field_lists = [row.fields for row in self._dialect.sample_rows(TextBlock(line.first_line_number, text))]
            field_lists.append(re.findall(r"[^\s,;|]+", text.decode()))
            for fields in map(trim_fields, field_lists):
                if len(fields) == self._usual_field_count and self._is_header_comment(fields):
                    return TextRow(line.first_line_number, fields)
        return None

    def _infer_marked_header(self, line: TextBlock) -> TextRow | None:
        """`line` parses like the rows of the body, and has no header words. Return it if --header is given."""
        row = self._dialect.sample_rows(line)[0]
        if self._file.options.header is not None:
            return row if self._file.options.header else None
        fields = trim_fields(row.fields)
        if self._classify_row(fields, 0) == RowKind.AMBIGUOUS and not self._file.schema.tolerates_header:
            raise self._create_ambiguity_error(row, 0)
        return None

    def _is_header_comment(self, fields: list[str]) -> bool:
        if self._mapper.is_certain_header(fields):
            return True
        match = match_header(fields, self._file.schema)
        # A sentence such as `# source and target` has two known words.
        if not match or (match.deduced_roles and self._dialect == WHITESPACE):
            return False
        return self._classify_row(fields, 0) == RowKind.HEADER

    def _find_certain_header(self) -> int | None:
        if self._file.options.header is False:
            return None
        is_header = [self._mapper.is_certain_header(row.fields) for row in self._rows[:HEADER_SEARCH_ROWS]]
        return is_header.index(True) if any(is_header) else None

    def _infer_header(self) -> int | None:
        """Return the index of the first row that is wide enough not to be a title, if that row is a header."""
        options = self._file.options
        field_counts = [len(trim_fields(row.fields)) for row in self._rows]
        index = next(index for index, count in enumerate(field_counts) if count >= self._usual_field_count)
        fields = trim_fields(self._rows[index].fields)
        is_mapped = options.columns or match_header(fields, self._file.schema)
        if CYTOSCAPE_EDGE_TABLE_NAMES.issubset(fields) and not is_mapped:
            raise InputError(
                f"{self._locate_row(self._rows[index])}: this Cytoscape edge table has no source and target columns; "
                "export the network as SIF instead"
            )
        if options.header is False or not fields:
            return None
        if options.header:
            return index
        if index >= HEADER_SEARCH_ROWS or self._mapper.flag_names.keys() - self._mapper.flag_indices.keys():
            return None
        row_kind = self._classify_row(fields, index + 1)
        if row_kind == RowKind.AMBIGUOUS and not self._file.schema.tolerates_header:
            raise self._create_ambiguity_error(self._rows[index], index + 1)
        return index if row_kind == RowKind.HEADER else None

    def _classify_row(self, fields: list[str], next_row_index: int) -> RowKind:
        sample_rows = partial(self._sample_names, next_row_index, len(fields))
        row_kind = classify_first_row(fields, sample_rows, self._file.schema)
        is_pandas_header = self._suffix == ".csv" and fields == [str(index) for index in range(len(fields))]
        return RowKind.AMBIGUOUS if row_kind == RowKind.DATA and is_pandas_header and sample_rows(1) else row_kind

    def _sample_names(self, start: int, field_count: int, row_count: int) -> Rows:
        """Return the first `field_count` stripped fields of at most `row_count` rows, from the row at `start` on."""
        rows = self._dialect.sample_rows(self._body, start + row_count)[start:]
        return [[text.strip() for text in row.fields[:field_count]] for row in rows if len(row.fields) >= field_count]

    def _create_ambiguity_error(self, row: TextRow, next_row_index: int) -> InputError:
        fields = trim_fields(row.fields)
        columns_flag = ""
        can_choose_columns = self._file.schema.accepts_columns_flag and not self._mapper.flag_indices
        if can_choose_columns and len(fields) >= len(TRIPLE_ROLES):
            indices = self._suggest_columns(next_row_index)
            has_labels = len(fields) == len(self._file.schema.roles) and is_label(self._rows[-1].fields[-1])
            if indices != list(range(len(fields))) and not has_labels:
                columns_flag = f" {format_columns_flag(indices)}"
        return InputError(
            f"{self._locate_row(row)}: {format_list(fields)} may be a header; "
            f"give --header{columns_flag} to skip it, or --no-header{columns_flag} to read it as data"
        )

    def _create_layout_with_header(self, header_row: TextRow, preceding_rows: list[TextRow]) -> FileLayout:
        header = trim_fields(header_row.fields)
        column_indices = self._mapper.map_named_columns(header, self._locate_row(header_row), self._file.report)
        self._remap_gephi_columns(column_indices, self._rows[len(preceding_rows) + 1 :])

        def is_record(fields: list[str]) -> bool:
            has_header_width = len(trim_fields(fields)) <= len(header) <= len(fields)
            return has_header_width and all(fields[index] for index in column_indices.values())

        skipped_lines = {row.line_number: "title lines" for row in preceding_rows if not is_record(row.fields)}
        layout = FileLayout(self._dialect, len(header), column_indices, header, skipped_lines)
        if all(header[index].isdecimal() for index in column_indices.values()):
            # A later row `0,1,2` is a triple of ids, and not a repeated header.
            layout.header = []
            skipped_lines[header_row.line_number] = "header lines"
        return layout

    def _remap_gephi_columns(self, column_indices: ColumnIndices, rows: list[TextRow]) -> None:
        """Take the relation from Gephi's `Label` column, or ignore that column if it is empty."""
        if self._file.options.columns or not {"relation", "label"} <= column_indices.keys():
            return
        complete_rows = [row.fields for row in rows if len(row.fields) > max(column_indices.values())]
        edge_types = {fields[column_indices["relation"]].lower() for fields in complete_rows}
        labels = [text for fields in complete_rows if (text := fields[column_indices["label"]])]
        if not edge_types or not edge_types.issubset(GEPHI_EDGE_TYPES) or (labels and all(map(is_label, labels))):
            return
        label_index = column_indices.pop("label")
        if labels:
            column_indices["relation"] = label_index
            self._file.report.add_note(f"column {label_index + 1}, Gephi's label, is the relation instead of its type")

    def _create_layout_without_header(self) -> FileLayout:
        first_row = self._rows[0]
        fields = trim_fields(first_row.fields)
        location = self._locate_row(first_row)
        schema = self._file.schema
        if sum(map(bool, fields)) == 1 and self._usual_field_count > 1 and not self._file.options.drop_incomplete:
            raise InputError(
                f"{location}: expected {self._usual_field_count} fields, found only {format_list(fields[-1:])}; "
                "if the line is a title, start it with #, or give --drop-incomplete"
            )
        if self._mapper.flag_indices:
            return self._create_layout_from_flag(first_row)
        if self._suffix == SIF_SUFFIX:
            fields = fields[: len(TRIPLE_ROLES)]
        if len(fields) < len(schema.required_roles) <= self._usual_field_count:
            fields = [*fields, *[""] * (len(schema.required_roles) - len(fields))]  # a short row, not an edge list
        if schema.accepts_columns_flag and not self._mapper.flag_names and len(fields) > len(schema.roles):
            raise InputError(
                f"{location}: expected head, relation and tail, or a header that names them; "
                f"found {len(fields)} columns: {format_list(fields)}; "
                f"give their column numbers, as in {format_columns_flag(self._suggest_columns(0))}"
            )
        column_indices = self._mapper.map_unnamed_columns(fields, location)
        return FileLayout(self._dialect, len(column_indices), column_indices)

    def _create_layout_from_flag(self, first_row: TextRow) -> FileLayout:
        fields = first_row.fields
        column_indices = self._mapper.map_unnamed_columns(fields, self._locate_row(first_row))
        if column_indices.get("label", 0) >= max(1, len(trim_fields(fields))):  # only a trailing separator
            del column_indices["label"]
        used_indices = column_indices.values()
        filled_indices = {index for row in self._rows for index, text in enumerate(row.fields) if text}
        ignored_numbers = [str(index + 1) for index in sorted(filled_indices) if index not in used_indices]
        if ignored_numbers:
            self._file.report.add_note(
                f"columns ignored in {escape_control_characters(self._file.path)}: {', '.join(ignored_numbers)}; "
                "if one is a label, add it to --columns"
            )
        if self._mapper.flag_names:
            return FileLayout(self._dialect, len(fields), column_indices)
        return FileLayout(self._dialect, max(used_indices) + 1, column_indices, allows_extra_fields=True)

    def _validate_labels(self, layout: FileLayout, start: int) -> None:
        """Reject a column that is not a label here, where the flag that skips it is known."""
        label_index = layout.column_indices.get("label")
        if label_index is None:
            return
        for row in self._rows[start:]:
            is_complete = (
                len(row.fields) > max(layout.column_indices.values()) and trim_fields(row.fields) != layout.header
            )
            if is_complete and row.fields[label_index] and not is_label(row.fields[label_index]):
                flag = format_mapping_flag(
                    {role: index for role, index in layout.column_indices.items() if role != "label"}
                )
                if self._mapper.assumed_order and not layout.header:
                    flag = format_columns_flag(self._suggest_columns(start))
                if "weight" not in layout.column_indices and WEIGHT_PATTERN.fullmatch(row.fields[label_index]):
                    flag += f", and append ,weight={label_index + 1} if it is a weight"
                raise InputError(
                    f"{self._locate_row(row)}: {describe_unknown_label(row.fields[label_index])}; "
                    f"if column {label_index + 1} is not a label, give {flag}"
                )

    def _suggest_columns(self, start: int) -> list[int]:
        """Return the likeliest columns of a triple or an edge list, judging by the rows from `start` on."""
        first_fields = [row.fields[0] for row in self._rows[start:]]
        sequences = [[str(first + offset) for offset in range(len(first_fields))] for first in (0, 1)]
        has_row_numbers = len(first_fields) >= MIN_ROWS_FOR_ROW_NUMBERS and first_fields in sequences
        first_index = int(has_row_numbers and self._usual_field_count > len(TRIPLE_ROLES))
        column_indices: ColumnIndices = {role: index for index, role in enumerate(TRIPLE_ROLES, first_index)}
        rows = self._sample_names(start, first_index + len(TRIPLE_ROLES), SAMPLE_ROWS)
        heads, relations, tails = ([row[index] for row in rows] for index in column_indices.values())
        relation_role = find_misplaced_relation(heads, relations, tails)
        if relation_role == "tail" and are_weights(tails, heads):
            return [first_index, first_index + 1]
        return swap_relation(column_indices, relation_role) if relation_role else list(column_indices.values())

    def _locate_row(self, row: TextRow) -> str:
        return format_location(self._file.path, row.line_number)
