"""The mapping of a schema's roles to a file's columns: by --columns, by their names, or by their order."""

from collections.abc import Iterable, Sequence
from itertools import islice, product

from bigkge.config.read_options import ReadOptions
from bigkge.errors import InputError
from bigkge.readers.batch import AssumedOrder, ReadReport
from bigkge.readers.header_matching import (
    Candidates,
    find_displaced_columns,
    find_standard_names,
    is_standard_header,
    match_header,
)
from bigkge.readers.header_words import (
    Specificity,
    is_index_name,
    is_weight_name,
    normalize_header_name,
    parse_header_word,
)
from bigkge.readers.schema import PAIR_SCHEMA, RecordSchema
from bigkge.readers.weight_column import WeightColumn
from bigkge.utils.formatting import format_list, quote_value

EDGE_LIST_ROLES = PAIR_SCHEMA.roles
MAX_SUGGESTED_FLAGS = 4
GENERIC_FLAG_ADVICE = "--columns with the numbers of the head, relation and tail columns"

ColumnIndices = dict[str, int]  # the column of each role that a file has, in the order of the schema's roles


class ColumnMapper:
    """Maps the columns of one file, which may lack an optional role that --columns names, as train lacks the label."""

    def __init__(self, schema: RecordSchema, options: ReadOptions) -> None:
        self.schema = schema
        self.flag_names: dict[str, str] = {}  # the header name that --columns gives for each role
        self.flag_indices: ColumnIndices = {}  # from --columns, for a file whose header lacks those names
        # Set if neither a header nor --columns gave the roles, so that the data must confirm them.
        self.assumed_order: AssumedOrder | None = None
        self.weight_column = WeightColumn(schema, options)
        if schema.accepts_columns_flag and options.columns is not None:
            self._parse_flag(options.columns)

    def is_certain_header(self, fields: Sequence[str]) -> bool:
        """Return whether `fields` are a header, whatever the other rows contain."""
        return self._contains_flag_names(fields) or is_standard_header(fields, self.schema)

    def map_named_columns(
        self, names: Sequence[str], location: str, report: ReadReport, is_ordered: bool = True
    ) -> ColumnIndices:
        """Map the columns of a table, or of text with a header. Unless `is_ordered`, their order means nothing."""
        has_flag_names = self._contains_flag_names(names)
        if has_flag_names:
            column_indices = self._map_flag_names(names, location)
        elif self.flag_names or self.flag_indices:
            column_indices = self._map_by_position(names, location)
        elif match := match_header(names, self.schema):
            self._reject_displaced_columns(match.candidates, names, location)
            column_indices = self._resolve_candidates(match.candidates, names, location)
            if "relation" in match.deduced_roles:
                self.assumed_order = AssumedOrder(location, column_indices)
        else:
            column_indices = self._map_unknown_names(names, location, is_ordered)
            roles = ", ".join(column_indices)
            used_names = format_list([names[index] for index in column_indices.values()])
            report.add_note(f"columns {used_names} are read as {roles}; --columns changes that")
        column_indices = self.weight_column.add_from_header(column_indices, names, location, has_flag_names)
        unused_names = [name for index, name in enumerate(names) if index not in column_indices.values()]
        self.weight_column.report_unused_columns(unused_names, report)
        return column_indices

    def map_unnamed_columns(self, fields: Sequence[str], location: str) -> ColumnIndices:
        """Map the columns of text without a header, whose first row is `fields`."""
        return self.weight_column.add_from_flag(self._map_by_position(fields, location), len(fields), location)

    def _map_by_position(self, fields: Sequence[str], location: str, first_index: int = 0) -> ColumnIndices:
        """Map the columns from `first_index` on, of a file whose first row is `fields`."""
        if self.flag_indices:
            optional_roles = self.schema.optional_roles
            required_count = 1 + max(index for role, index in self.flag_indices.items() if role not in optional_roles)
            if required_count > len(fields):
                raise InputError(f"{location}: --columns needs {required_count} columns, found {len(fields)}")
            return {role: index for role, index in self.flag_indices.items() if index < len(fields)}
        if self.flag_names:
            expected_names = format_list(list(self.flag_names.values()))
            raise InputError(f"{location}: no header has the --columns {expected_names}; found {format_list(fields)}")
        column_count = len(fields) - first_index
        if column_count > len(self.schema.roles):
            raise self._create_mapping_error(fields, location, first_index)
        roles = self.schema.roles[: max(len(self.schema.required_roles), column_count)]
        if self.schema.accepts_edge_list and column_count == len(EDGE_LIST_ROLES):
            roles = EDGE_LIST_ROLES
        column_indices = {role: index for index, role in enumerate(roles, first_index)}
        self.assumed_order = AssumedOrder(location, column_indices)
        return column_indices

    def _create_mapping_error(
        self, fields: Sequence[str], location: str, first_index: int, is_relation_last: bool = False
    ) -> InputError:
        message = (
            f"{location}: expected {', '.join(self.schema.required_roles)}, or a header that names them; "
            f"found {len(fields)} columns: {format_list(fields)}"
        )
        if not self.schema.accepts_columns_flag:
            return InputError(message)
        if _is_weighted_edge_list(fields[first_index:]):
            advice = f"{format_columns_flag([first_index, first_index + 1])} for an edge list, or {GENERIC_FLAG_ADVICE}"
        elif is_relation_last:
            flag = format_columns_flag([first_index, len(fields) - 1, first_index + 1])
            advice = f"the numbers of the head, relation and tail columns, as in {flag}"
        else:
            advice = f"{GENERIC_FLAG_ADVICE}, or those of the head and tail for an edge list"
        return InputError(f"{message}; give {advice}")

    def _reject_displaced_columns(self, candidates: Candidates, names: Sequence[str], location: str) -> None:
        indices = find_displaced_columns(names, candidates) if self.schema.accepts_columns_flag else None
        if indices:
            label_indices = candidates.get("label", [])[:1]
            named_indices = [candidates[role][0] for role in self.schema.required_roles]
            choices = [
                f"{format_columns_flag(choice + label_indices)} for {format_list([names[index] for index in choice])}"
                for choice in (indices, named_indices)
            ]
            raise InputError(f"{location}: the head and tail columns are ambiguous; give {', or '.join(choices)}")

    def _parse_flag(self, columns_flag: str) -> None:
        items = self.weight_column.parse_flag([normalize_header_name(item) for item in columns_flag.split(",")])
        role_items = [item for item in items if item not in ("_", "weight")]
        is_edge_list = len(role_items) == len(EDGE_LIST_ROLES)
        schema = PAIR_SCHEMA if is_edge_list else self.schema
        if is_standard_header(items, schema):
            candidates = find_standard_names(items, schema)
            if all(len(indices) == 1 for indices in candidates.values()):
                self.flag_indices = {role: indices[0] for role, indices in candidates.items()}
                self.flag_names = {role: items[index] for role, index in self.flag_indices.items()}
                if "weight" in items:
                    self.weight_column.flag_index = items.index("weight")
                return
        items = [item for item in items if item != "weight"]
        has_valid_count = len(schema.required_roles) <= len(items) <= len(schema.roles)
        if not has_valid_count or len(set(items)) < len(items) or not all(items):
            raise InputError(
                f"--columns {quote_value(columns_flag)} must give the role of each column, as in head,tail,relation, "
                "or name or number the columns of head, relation and tail, as in src,type,dst or 1,3,2"
            )
        item_by_role = dict(zip(schema.roles, items, strict=False))
        if all(item.isdecimal() and int(item) > 0 for item in items):
            self.flag_indices = {role: int(item) - 1 for role, item in item_by_role.items()}
        else:
            self.flag_names = item_by_role

    def _contains_flag_names(self, fields: Sequence[str]) -> bool:
        required_names = {name for role, name in self.flag_names.items() if role in self.schema.required_roles}
        return bool(required_names) and required_names <= set(map(normalize_header_name, fields))

    def _map_flag_names(self, header: Sequence[str], location: str) -> ColumnIndices:
        names = [normalize_header_name(name) for name in header]
        for name in self.flag_names.values():
            if names.count(name) > 1:
                raise InputError(f"{location}: two columns are named {quote_value(name)}; give --columns as numbers")
        return {role: names.index(name) for role, name in self.flag_names.items() if name in names}

    def _resolve_candidates(self, candidates: Candidates, names: Sequence[str], location: str) -> ColumnIndices:
        candidates = {role: candidates[role] for role in self.schema.roles if role in candidates}
        for role, indices in candidates.items():
            if len(indices) > 1:
                message = f"{location}: {format_list([names[index] for index in indices])} could each be the {role}"
                if self.schema.accepts_columns_flag:
                    message += f"; give {' or '.join(_suggest_flags(candidates))}"
                raise InputError(message)
        return {role: indices[0] for role, indices in candidates.items()}

    def _map_unknown_names(self, names: Sequence[str], location: str, is_ordered: bool) -> ColumnIndices:
        """Map columns by position, unless a name contradicts its position."""
        first_index = int(bool(names) and is_index_name(names[0]))
        if self.schema.accepts_columns_flag and len(names) > len(EDGE_LIST_ROLES) and is_weight_name(names[-1]):
            names = names[:-1]
        column_indices = self._map_by_position(names, location, first_index)
        has_weight_as_label = "label" in column_indices and _is_weighted_edge_list(names[first_index:])
        if not is_ordered or has_weight_as_label or max(column_indices.values()) >= len(names):
            raise self._create_mapping_error(names, location, first_index, is_relation_last=not is_ordered)
        for role, index in column_indices.items():
            word = parse_header_word(names[index])
            if word and word.role not in (role, "metadata") and word.specificity != Specificity.INITIAL:
                is_relation_last = word.role == "relation" and index == len(names) - 1
                raise self._create_mapping_error(names, location, first_index, is_relation_last)
        return column_indices


def format_columns_flag(indices: Iterable[int], weight_index: int | None = None) -> str:
    weight_item = "" if weight_index is None else f",weight={weight_index + 1}"
    return f"--columns {','.join(str(index + 1) for index in indices)}{weight_item}"


def format_mapping_flag(column_indices: ColumnIndices) -> str:
    """Return the --columns flag that selects exactly `column_indices`."""
    indices = [index for role, index in column_indices.items() if role != "weight"]
    return format_columns_flag(indices, column_indices.get("weight"))


def _is_weighted_edge_list(names: Sequence[str]) -> bool:
    """Return whether all `names` after the first two are words such as `rating` and `timestamp`."""
    words = [parse_header_word(name) for name in names[len(EDGE_LIST_ROLES) :]]
    return bool(words) and all(word and word.role in ("metadata", "score") for word in words)


def _suggest_flags(candidates: Candidates) -> list[str]:
    """Return a --columns flag for each choice. Equally many heads and tails are paired, as `x_id` is with `y_id`."""
    heads = candidates["head"]
    tails = candidates["tail"]
    pairs = list(zip(heads, tails, strict=True) if len(heads) == len(tails) else product(heads, tails))
    choices = (dict(zip(candidates, indices, strict=True)) for indices in product(*candidates.values()))
    flags = (format_columns_flag(choice.values()) for choice in choices if (choice["head"], choice["tail"]) in pairs)
    return list(islice(flags, MAX_SUGGESTED_FLAGS))
