"""Matching of column names to a schema's roles."""

from collections.abc import Sequence
from dataclasses import dataclass

from bigkge.readers.header_words import (
    ROLE_BY_STANDARD_NAME,
    HeaderWord,
    Specificity,
    is_index_name,
    is_weak_entity_word,
    is_weight_name,
    normalize_header_name,
    parse_header_word,
)
from bigkge.readers.schema import RecordSchema

INITIALS_HEADERS = ({"h", "r", "t"}, {"s", "p", "o"}, {"s", "r", "o"}, {"s", "r", "t"}, {"h", "t"}, {"s", "o"})

Candidates = dict[str, list[int]]  # for each role, the indices of the columns that fit it equally well


@dataclass
class HeaderMatch:
    candidates: Candidates
    deduced_roles: tuple[str, ...] = ()  # their names are unknown, and they take the remaining columns
    has_only_initials: bool = False


def find_standard_names(names: Sequence[str], schema: RecordSchema) -> Candidates:
    """Return the columns of each role that one of `names` gives by its standard name."""
    roles = [ROLE_BY_STANDARD_NAME.get(normalize_header_name(name)) for name in names]
    return {
        role: [index for index, other_role in enumerate(roles) if other_role == role]
        for role in schema.roles
        if role in roles
    }


def is_standard_header(names: Sequence[str], schema: RecordSchema) -> bool:
    return set(schema.required_roles) <= set(find_standard_names(names, schema))


def match_header(names: Sequence[str], schema: RecordSchema) -> HeaderMatch | None:
    """Return the columns of each role, or None if too few of `names` are known."""
    standard_candidates = find_standard_names(names, schema)
    if is_standard_header(names, schema) and all(len(indices) == 1 for indices in standard_candidates.values()):
        return HeaderMatch(standard_candidates)

    words = {index: word for index, name in enumerate(names) if (word := parse_header_word(name))}
    candidates = _find_candidates(names, words, schema)
    known_indices = [indices[0] for role, indices in candidates.items() if role in schema.required_roles]
    full_words = [words[index] for index in known_indices if words[index].specificity != Specificity.INITIAL]
    missing_roles = tuple(role for role in schema.required_roles if role not in candidates)
    unknown_indices = [index for index, name in enumerate(names) if index not in words and not is_index_name(name)]
    is_edge_list = schema.accepts_edge_list and missing_roles == ("relation",) and not unknown_indices
    if not missing_roles or is_edge_list:
        if full_words:
            return HeaderMatch(candidates)
        initials = {normalize_header_name(names[index]).lstrip("?") for index in known_indices}
        return HeaderMatch(candidates, has_only_initials=True) if initials in INITIALS_HEADERS else None

    if len(missing_roles) == 1 and len(full_words) > 1:
        # pandas writes its index, which may be the head, without a name.
        remaining_indices = unknown_indices or [index for index in range(len(names)) if index not in words]
        if missing_roles != ("relation",):
            metadata_indices = [index for index, word in words.items() if word.role == "metadata"]
            metadata_indices = [index for index in metadata_indices if not is_weight_name(names[index])]
            value_indices = [index for index in metadata_indices if _is_value_name(names[index])]
            remaining_indices = sorted(unknown_indices + value_indices) or remaining_indices or metadata_indices
        if remaining_indices:
            return HeaderMatch(candidates | {missing_roles[0]: remaining_indices}, missing_roles)
    has_relation_word = any(word.role == "relation" and word.specificity < Specificity.GENERIC for word in full_words)
    if missing_roles == ("head", "tail") and has_relation_word and len(unknown_indices) == len(missing_roles):
        return HeaderMatch(candidates | {"head": unknown_indices[:1], "tail": unknown_indices[1:]}, missing_roles)
    return None


def find_displaced_columns(names: Sequence[str], candidates: Candidates) -> list[int] | None:
    """Return the relation's column and its two neighbours, if a weak word elsewhere took the role of one of them.

    In `drug,relation,target,source`, the word `source` takes the head from `drug`.
    """
    relation_indices = candidates.get("relation", [])
    if len(relation_indices) != 1 or not 0 < relation_indices[0] < len(names) - 1:
        return None
    relation_index = relation_indices[0]
    word_by_role = {role: parse_header_word(names[candidates[role][0]]) for role in ("head", "tail")}
    head_word, tail_word = word_by_role.values()
    if head_word and tail_word and head_word.family_index == tail_word.family_index:
        is_in_order = candidates["head"][0] < relation_index < candidates["tail"][0]
        if is_in_order or list(map(normalize_header_name, names[:2])) == ["source", "target"]:
            return None
    is_displaced = False
    for role, index in (("head", relation_index - 1), ("tail", relation_index + 1)):
        if index in candidates[role]:
            continue
        word = word_by_role[role]
        name = names[index]
        is_unknown = _is_value_name(name) or not (parse_header_word(name) or is_index_name(name))
        if not (is_unknown and word and is_weak_entity_word(word)):
            return None
        is_displaced = True
    return [relation_index - 1, relation_index, relation_index + 1] if is_displaced else None


def _is_value_name(name: str) -> bool:
    """A column named `value` is the weight of an edge list, but the tail of a triple."""
    return normalize_header_name(name) == "value"


def _find_candidates(names: Sequence[str], words: dict[int, HeaderWord], schema: RecordSchema) -> Candidates:
    """Return the columns with the most specific names for each role."""
    word_set = set(words.values())

    def compute_rank(word: HeaderWord) -> tuple[bool, Specificity]:
        # Beside `subject` and `object`, a column `source` is the provenance.
        is_paired = {word._replace(role="head"), word._replace(role="tail")} <= word_set
        return word.role in ("head", "tail") and not is_paired, word.specificity

    candidates = {}
    for role in schema.roles:
        ranks = {index: compute_rank(word) for index, word in words.items() if word.role == role}
        if ranks:
            best_rank = min(ranks.values())
            candidates[role] = [index for index, rank in ranks.items() if rank == best_rank]

    relation_names = {normalize_header_name(names[index]): index for index in candidates.get("relation", [])}
    if relation_names.keys() == {"predicate", "relation"}:  # KGX, in which `relation` is a secondary ontology term
        candidates["relation"] = [relation_names["predicate"]]
    label_indices = [index for index, word in words.items() if word.role == "label"]
    if label_indices and "relation" in schema.roles and "relation" not in candidates:  # KGTK and Graphviz
        candidates["relation"] = label_indices
        candidates.pop("label", None)
    return candidates
