"""Many queries at once, from names to ids."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bigkge.errors import InputError, QueryError
from bigkge.inference.name_index import UNKNOWN
from bigkge.inference.statuses import compute_statuses
from bigkge.inference.vocabulary import SnapshotVocabulary
from bigkge.scoring.filter_index import MISSING

type Query = Sequence[Any]  # the names of head, relation and tail, with None for the one to predict


class EncodedQueries(NamedTuple):
    ids: np.ndarray  # (n, 3), with MISSING for the one to predict; meaningless where the status is unknown
    statuses: np.ndarray  # (n,)


def encode_queries(
    queries: Sequence[Query], vocabularies: Sequence[SnapshotVocabulary], mark_unknown: bool
) -> EncodedQueries:
    """Each column has a vocabulary. Unless `mark_unknown`, an unknown name raises and an untrained one warns."""
    for query_number, query in enumerate(queries, 1):
        if not isinstance(query, tuple | list) or len(query) != 3:
            raise QueryError(f"query {query_number}: expected a tuple of head, relation and tail")
        if sum(name is None for name in query) != 1:
            raise QueryError(
                f"query {query_number}: exactly one of head, relation and tail must be ? in a file, or None in Python"
            )

    query_ids = np.full((len(queries), 3), MISSING)
    is_known = np.ones(len(queries), bool)
    is_trained = np.ones(len(queries), bool)
    for column, vocabulary in enumerate(vocabularies):
        given_indices = np.flatnonzero([query[column] is not None for query in queries])
        ids = vocabulary.lookup_unchecked_values([queries[index][column] for index in given_indices.tolist()])
        query_ids[given_indices, column] = ids
        is_known[given_indices] &= ids != UNKNOWN
        is_trained[given_indices] &= vocabulary.trained_mask[ids]
        for index in given_indices[(ids == UNKNOWN) | ~vocabulary.trained_mask[ids]]:
            _check_name(vocabulary, queries[index][column], index + 1, mark_unknown)
    return EncodedQueries(query_ids, compute_statuses(is_known, is_trained))


def _check_name(vocabulary: SnapshotVocabulary, name: Any, query_number: int, mark_unknown: bool) -> None:
    """Raise or warn for a name that is unknown or untrained. A value of a wrong type raises in any case."""
    try:
        vocabulary.convert_name(name)
    except InputError as error:
        raise QueryError(f"query {query_number}: {error}") from None
    if mark_unknown:
        return
    try:
        vocabulary.resolve_name(name)
    except InputError as error:
        raise QueryError(f"query {query_number}: {error}. With --mark-unknown, the others are answered") from None
