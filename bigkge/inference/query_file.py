"""A file of queries: triples in which `?` stands for the name to predict."""

import warnings
from collections.abc import Iterator

import pyarrow as pa

from bigkge.errors import InputError, QueryError
from bigkge.inference.predictor import Predictor, SearchOptions
from bigkge.inference.query_encoding import Query
from bigkge.inference.score_tables import read_triple_batches
from bigkge.readers.batch import ReadReport
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location
from bigkge.utils.progress import show_progress

PLACEHOLDER = "?"


def predict_query_file(
    predictor: Predictor, path: Location, options: SearchOptions, mark_unknown: bool = False
) -> Iterator[pa.Table]:
    """Run `Predictor.answer_queries` on the queries in `path`, with a progress bar."""
    queries: list[Query] = []
    for batch in read_triple_batches(predictor.model, path, options.read_options, ReadReport()):
        for triple in zip(batch.head.to_pylist(), batch.relation.to_pylist(), batch.tail.to_pylist(), strict=True):
            queries.append(tuple(None if name.strip() == PLACEHOLDER else name for name in triple))
    if not queries:
        raise InputError(f"{escape_control_characters(path)} contains no queries")

    unknown_count = 0
    try:
        with show_progress("predicting", len(queries), "queries") as progress_bar:
            for table in predictor.answer_queries(queries, options, mark_unknown, progress_bar.advance):
                unknown_count += table["score"].null_count
                yield table
    except QueryError as error:
        raise InputError(f"{escape_control_characters(path)}, {error}") from None
    if unknown_count:
        warnings.warn(f"{unknown_count:,} of {len(queries):,} queries are marked unknown, with no answer", stacklevel=1)
