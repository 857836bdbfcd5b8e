"""The kinds of record that an input file can contain. A role is the meaning of a column, such as "head"."""

from dataclasses import dataclass, replace

NAME_ROLES = ("head", "relation", "tail", "text")  # the other roles are converted to booleans or numbers


@dataclass(frozen=True)
class RecordSchema:
    """The roles of a record, in the order of the columns of a file without a header."""

    required_roles: tuple[str, ...]
    optional_roles: tuple[str, ...] = ()
    accepts_columns_flag: bool = False
    accepts_edge_list: bool = False  # a file may have only a head and a tail
    reads_weights: bool = False  # the role "weight" has no position: only a header or --columns gives it
    tolerates_header: bool = False  # reading a header as a record has no effect
    rejects_atypical_first_row: bool = True  # a first row whose names never recur may be an unknown header

    @property
    def roles(self) -> tuple[str, ...]:
        return self.required_roles + self.optional_roles

    def for_split(self, split: str) -> RecordSchema:
        """Return the schema of the files of `split`. Only training triples have weights."""
        return self if split == "train" else replace(self, reads_weights=False)


TRIPLE_SCHEMA = RecordSchema(
    ("head", "relation", "tail"),
    optional_roles=("label",),
    accepts_columns_flag=True,
    accepts_edge_list=True,
    reads_weights=True,
)
# Triples to look up in a model are not trained on, and may have any names.
LOOKUP_TRIPLE_SCHEMA = replace(TRIPLE_SCHEMA, rejects_atypical_first_row=False, reads_weights=False)
PAIR_SCHEMA = RecordSchema(("head", "tail"))
EXCLUDED_PAIR_SCHEMA = RecordSchema(("head", "tail"), tolerates_header=True)
MENTION_SCHEMA = RecordSchema(("head", "tail", "text"))
TEXT_SCORE_SCHEMA = RecordSchema(("head", "relation", "tail", "score"))
