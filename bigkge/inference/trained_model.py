"""The Python interface of a trained model. It validates the arguments, and the other modules do the work."""

import os
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Annotated, Any, Literal, overload

import numpy as np
import pyarrow as pa
from msgspec import Meta

from bigkge.config.discovery import DEFAULT_TOP
from bigkge.config.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from bigkge.errors import CorruptDataError, InputError
from bigkge.inference.candidate_names import CandidateSource
from bigkge.inference.name_index import Name, is_name_collection, list_names
from bigkge.inference.predictor import Predictor, SearchOptions
from bigkge.inference.python_errors import iterate_with_python_errors, name_python_parameters
from bigkge.inference.query_encoding import Query
from bigkge.inference.stored_model import StoredModel
from bigkge.inference.temporary_run import TemporaryRun
from bigkge.readers.batch import ReadReport
from bigkge.utils.argument_checks import validate_argument, validate_optional_path
from bigkge.utils.locations import Location, validate_location, validate_optional_location
from bigkge.utils.parallel import use_one_torch_thread
lazy from bigkge.discovery.facts import discover_facts
lazy from bigkge.distributed.context import DistributedContext, count_available_cores, init_single_process
lazy from bigkge.evaluation.link_prediction import get_final_sample_size
lazy from bigkge.inference.model_evaluation import EvaluationOptions, evaluate_stored_model
lazy from bigkge.inference.model_export import export_model
lazy from bigkge.inference.score_tables import iterate_score_tables

MAX_TOP = 1 << 31  # exceeds the number of candidates, since ids are int32

type PathArgument = str | os.PathLike[str] | Location
DeviceName = Literal["auto", "cpu", "cuda"]
PositiveInt32 = Annotated[int, Meta(ge=1, lt=1 << 31)]


class TrainedModel:
    """The model of a run or an export. Its arrays are read on first use, and tables are returned as Arrow tables.

    An integer stands for the name that is its decimal text. A pickle of the model holds its path, not its arrays.
    """

    def __init__(
        self,
        path: PathArgument,
        data: PathArgument | None = None,
        *,
        labels: PathArgument | None = None,
        device: DeviceName = "cpu",
    ) -> None:
        self._location = validate_location(path, "path").absolute()
        labels_path = validate_optional_location(labels, "labels")
        self._labels_path = labels_path and labels_path.absolute()
        dataset_path = validate_optional_path(data, "data")
        self._dataset_path = dataset_path and dataset_path.absolute()
        self._device_name: str = validate_argument(device, "device", DeviceName)
        self._temporary_run: TemporaryRun | None = None
        self._identity: Any = None
        snapshot = self._model.snapshot
        self.dim: int = snapshot.dim
        self.recipe: dict[str, Any] = snapshot.attributes["recipe"]

    def __repr__(self) -> str:
        snapshot = self._model.snapshot
        sizes = f"{snapshot.entity_count:,} entities, {snapshot.relation_count:,} relations"
        return f"<TrainedModel {self.recipe['model']}, dim {self.dim}, {sizes}>"

    def __getstate__(self) -> dict[str, Any]:
        """The copy opens its files on first use, since an error while unpickling would hang a process pool."""
        return {name: value for name, value in vars(self).items() if name not in ("_model", "_predictor")}

    @classmethod
    def from_temporary_run(cls, run: TemporaryRun) -> TrainedModel:
        """Return a model that keeps `run` in existence."""
        model = cls(run.path)
        model._temporary_run = run
        return model

    @property
    def path(self) -> Location:
        """The run or the export."""
        return self._location if self._temporary_run is None else self._temporary_run.path

    @property
    def entities(self) -> pa.Array:
        """The names of all entities, in row order."""
        return self._model.entities.all_names

    @property
    def relations(self) -> pa.Array:
        """The names of all relations, in row order."""
        return self._model.relations.all_names

    @cached_property
    def metrics(self) -> dict[str, Any] | None:
        """What `train` reports for the test split, or None without one. After `load`, the first access ranks it."""
        try:
            dataset = self._model.dataset
        except CorruptDataError:
            raise
        except InputError:
            return None
        if not dataset.count_triples("test"):
            return None
        limit = get_final_sample_size(self._model.scorer.model, dataset.entity_count, count_available_cores())
        return self.evaluate(limit=min(limit, dataset.count_triples("test")))

    def embedding(self, name: Name | Iterable[Name]) -> np.ndarray:
        """Return an entity's (dim,) float32 embedding, or the (n, dim) embeddings of a collection of n names."""
        entities = self._model.entities
        if is_name_collection(name):
            return self._model.embeddings.gather_rows(entities.resolve_names(list_names(name, "name")))
        return self._model.embeddings.gather_rows(np.array([entities.resolve_name(name)]))[0]

    @name_python_parameters()
    def predict(
        self,
        head: Name | None = None,
        relation: Name | None = None,
        tail: Name | None = None,
        *,
        top: int = 10,
        keep_known: bool = False,
        candidates: CandidateSource | None = None,
    ) -> pa.Table:
        """Given two of `head`, `relation` and `tail`, return the `top` best triples, with a column `score`.

        A run with a valid split also gives a `probability`.

        Given only `relation`, return the `top` best tails for each head that it has in training.

        Untrained candidates are excluded, and unless `keep_known`, so are training triples and the query's own entity.
        That entity remains a candidate if training has a self-loop of the relation. `candidates` restricts the answers
        to a collection of entities, to those in a file, or, as "observed", to those on that side of the relation.
        """
        query = (head, relation, tail)
        options = _create_search_options(top, keep_known, candidates)
        if head is None and tail is None and relation is not None:
            return pa.concat_tables(self._predictor.answer_every_head(relation, options))
        if sum(name is None for name in query) != 1:
            raise InputError("give exactly two of head, relation and tail, or only relation")
        return self._predictor.answer_query(query, options)

    @name_python_parameters()
    def predict_batches(
        self,
        queries: Iterable[Query],
        *,
        top: int = 10,
        keep_known: bool = False,
        candidates: CandidateSource | None = None,
        mark_unknown: bool = False,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Iterator[pa.Table]:
        """Run `predict` on many triples, each with one None, much faster than one by one. All are validated first.

        There is at least one table. Its first column, `query`, counts from 1. With `mark_unknown`, its last is
        `status`, and a query with an unknown name has one row without an answer. `advance` receives the number of
        queries that each table answered.
        """
        options = _create_search_options(top, keep_known, candidates)
        mark_unknown = validate_argument(mark_unknown, "mark_unknown", bool)
        if not callable(advance):
            raise InputError(f"advance must be callable, not {reprlib.repr(advance)}")
        tables = self._predictor.answer_queries(_list_queries(queries), options, mark_unknown, advance)
        return iterate_with_python_errors(tables)

    @name_python_parameters()
    def neighbours(self, name: Name, top: int = 10) -> pa.Table:
        """Return the `top` other trained entities nearest to `name`: columns `entity` and (Euclidean) `distance`."""
        return self._predictor.find_neighbours(name, _validate_top(top))

    @overload
    def score(self, head: Name, relation: Name, tail: Name, /) -> float: ...
    @overload
    def score(self, triples: Any, /, *, reading: ReadOptions | None = None) -> pa.Table: ...
    def score(self, *given: Any, reading: ReadOptions | None = None) -> float | pa.Table:
        """Return the score of one triple, or a table of scores for a path, an Arrow table, a data frame or a list.

        The table keeps the order of the rows. Its `status` is "unknown" or "untrained" if one of a row's names is, and
        otherwise "ok". It has a `probability` if the run has a valid split, and a boolean `verdict` after `bigkge
        classify` has set thresholds.
        """
        if len(given) == 1:
            return pa.concat_tables(self.score_batches(given[0], reading), promote_options="default")
        if len(given) != 3:
            raise InputError("give a head, a relation and a tail, or one collection of triples")
        columns = zip(self._model.vocabularies, given, strict=True)
        head_id, relation_id, tail_id = [vocabulary.resolve_name(name) for vocabulary, name in columns]
        with name_python_parameters():
            return float(self._model.scorer.score_triples(head_id, relation_id, tail_id)[0])

    @name_python_parameters()
    def score_batches(
        self, triples: Any, reading: ReadOptions | None = None, log: ReadReport | None = None
    ) -> Iterator[pa.Table]:
        """Yield the table of `score` in at least one batch. `log` counts the lines that contain no triple."""
        if not isinstance(log, ReadReport | None):
            raise InputError(f"log must be a ReadReport, not {reprlib.repr(log)}")
        tables = iterate_score_tables(self._model, triples, _validate_read_options(reading), log or ReadReport())
        return iterate_with_python_errors(tables)

    @name_python_parameters()
    def evaluate(
        self,
        split: Literal["test", "valid"] | None = None,
        *,
        limit: int | None = None,
        relation: Name | Iterable[Name] | None = None,
        triples: Any = None,
        skip_unknown: bool = False,
        candidates: CandidateSource | None = None,
        reading: ReadOptions | None = None,
        threads: int | None = None,
    ) -> dict[str, Any]:
        """Return what `bigkge evaluate --json` prints, by default for the test split. Each keyword is a flag.

        `relation` is a name or a collection of names. `triples` and `reading` are as for `score`, and `candidates` as
        for `predict`.
        """
        options = EvaluationOptions(
            split=validate_argument(split, "split", Literal["test", "valid"] | None),
            limit=validate_argument(limit, "limit", PositiveInt32 | None),
            relations=_list_relations(relation),
            triples=triples,
            skip_unknown=validate_argument(skip_unknown, "skip_unknown", bool),
            candidates=candidates,
            read_options=_validate_read_options(reading),
        )
        with self._open_context("evaluate", threads) as context:
            return evaluate_stored_model(context, self._model, options)

    @name_python_parameters()
    def discover(
        self, relation: Name | Iterable[Name] | None = None, *, top: int = DEFAULT_TOP, threads: int | None = None
    ) -> pa.Table:
        """Return the `top` most probable missing facts of one relation, of several, or by default of all.

        The columns are `head`, `relation`, `tail`, `score` and `probability`. The run needs a valid split.
        """
        model = self._model
        names = _list_relations(relation)
        relation_names = names and [model.relations.convert_name(name) for name in names]
        top = _validate_top(top)
        with self._open_context("discover", threads) as context:
            return model.labels.add_columns(discover_facts(context, model.snapshot, model.dataset, relation_names, top))

    @name_python_parameters(out="path")
    def export(self, path: PathArgument, *, overwrite: bool = False) -> None:
        """Write the model to a path or a URL that ends in .zarr, .parquet or .tsv, as `bigkge export` does."""
        output = validate_location(path, "path")
        overwrite = validate_argument(overwrite, "overwrite", bool)
        export_model(self._model.snapshot, self.path, output, self._model.labels, overwrite)

    @contextmanager
    def _open_context(self, method_name: str, threads: int | None) -> Iterator[DistributedContext]:
        """Restore the caller's thread settings on exit."""
        thread_count = validate_argument(threads, "threads", PositiveInt32 | None)
        with use_one_torch_thread():
            yield init_single_process(method_name, self._device_name, thread_count)

    @cached_property
    def _model(self) -> StoredModel:
        model = StoredModel(self.path, self._dataset_path, self._device_name, self._labels_path)
        # Unlike the checksum, these attributes stay the same when `classify` adds its thresholds.
        identity = [model.snapshot.attributes[name] for name in ("fingerprint", "recipe", "progress")]
        if self._identity not in (None, identity):
            raise InputError(f"{self.path} has been replaced since the model was pickled: load it again")
        self._identity = identity
        return model

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._model)


def load(
    path: PathArgument,
    data: PathArgument | None = None,
    *,
    labels: PathArgument | None = None,
    device: DeviceName = "cpu",
) -> TrainedModel:
    """Open a run, or an export, which may be at a URL. Each keyword is the flag of the same name of `predict`.

    `data` is the prepared dataset, for an export outside its run or a moved dataset.
    """
    return TrainedModel(path, data, labels=labels, device=device)


def _create_search_options(top: int, keep_known: bool, candidates: CandidateSource | None) -> SearchOptions:
    return SearchOptions(_validate_top(top), validate_argument(keep_known, "keep_known", bool), candidates)


def _validate_top(top: int) -> int:
    if not isinstance(top, int | np.integer) or top < 1:
        raise InputError(f"top must be an integer of at least 1, not {reprlib.repr(top)}")
    return min(int(top), MAX_TOP)


def _validate_read_options(reading: ReadOptions | None) -> ReadOptions:
    if not isinstance(reading, ReadOptions | None):
        raise InputError(f"reading must be a ReadOptions, not {reprlib.repr(reading)}")
    return reading or DEFAULT_READ_OPTIONS


def _list_relations(relation: Name | Iterable[Name] | None) -> list[Any] | None:
    if relation is None:
        return None
    names = list_names(relation, "relation") if is_name_collection(relation) else [relation]
    if not names:
        raise InputError("relation contains no names; None selects every relation")
    return names


def _list_queries(queries: Iterable[Query]) -> list[Query]:
    if isinstance(queries, np.ndarray) and queries.ndim:
        return queries.tolist()
    # Iterating over a table or a data frame would give its columns.
    if not is_name_collection(queries):
        raise InputError(f"queries must be a list of (head, relation, tail), not a {type(queries).__name__}")
    return list(queries)
