"""All that `--init` takes from an earlier model apart from its entities, from a snapshot or a Parquet export."""

import json
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import Tensor

from bigkge.config.training_config import TrainingConfig, load_stored_config
from bigkge.errors import InputError
from bigkge.models.registry import create_model
from bigkge.storage.snapshot_reader import Snapshot
from bigkge.storage.table_export import list_table_paths
from bigkge.storage.table_io import read_relation_state, read_relation_table
from bigkge.training.state import ColdSchedule, TrainingState, read_training_state
from bigkge.utils.arrays import TEXT, combine_chunks, create_string_array, to_numpy
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location, RemotePath

METADATA_KEY = b"bigkge"


class StoredModel(NamedTuple):
    config: TrainingConfig
    cold_schedule: ColdSchedule
    fingerprint: str | None  # of its dataset
    entity_count: int
    relation_names: pa.Array
    relation_counts: np.ndarray  # (relation_count,): the training triples of each
    relation_values: Tensor  # (table rows, vectors_per_relation, dim)
    relation_state: Tensor | None  # as in an EmbeddingTable; None in an export


def read_snapshot_model(snapshot: Snapshot) -> StoredModel:
    return StoredModel(
        config=snapshot.config,
        cold_schedule=read_training_state(snapshot).get_cold_schedule(snapshot.config),
        fingerprint=snapshot.fingerprint,
        entity_count=snapshot.entity_count,
        relation_names=create_string_array(snapshot.read_array("relation").tolist()),
        relation_counts=snapshot.read_array("relation_count"),
        relation_values=read_relation_table(snapshot)[..., : snapshot.dim],
        relation_state=read_relation_state(snapshot) if "relation_state" in snapshot.arrays else None,
    )


def read_parquet_model(path: Location, schema: pa.Schema, entity_count: int) -> StoredModel | None:
    """Return the model of a Parquet export, or None unless `path` is one and has its file of relations beside it."""
    _, relation_path, shared_path = list_table_paths(path)
    metadata = (schema.metadata or {}).get(METADATA_KEY)
    if metadata is None or not relation_path.is_file():
        return None

    def read_table(table_path: Location) -> pa.Table:
        table = pq.ParquetFile(open_parquet_input(table_path)).read()
        if (table.schema.metadata or {}).get(METADATA_KEY) != metadata:
            raise ValueError(f"{table_path} belongs to another export")
        return table

    def read_parameter(parameter_name: str) -> Tensor:
        name = f"relation_{parameter_name}"
        if name in relations.column_names:
            values = pc.list_flatten(relations[name])
        else:
            values = read_table(shared_path).filter(pc.field("array") == name)["value"]
        return torch.from_numpy(to_numpy(values).reshape(description["shapes"][name]).astype(np.float32))

    try:
        description = json.loads(metadata)
        config = load_stored_config(description["recipe"], path)
        model = create_model(config)
        relations = read_table(relation_path)
        parameters = {name: read_parameter(name) for name in model.array_axes}
        return StoredModel(
            config=config,
            cold_schedule=msgspec.convert(description.get("progress", {}), TrainingState).get_cold_schedule(config),
            fingerprint=None,
            entity_count=entity_count,
            relation_names=combine_chunks(relations["relation"]).cast(TEXT),
            relation_counts=to_numpy(relations["relation_count"]),
            relation_values=model.pack_table(parameters, len(relations)),
            relation_state=None,
        )
    except InputError:
        raise
    except (ValueError, KeyError, OSError, pa.ArrowException) as error:
        raise InputError(
            f"--init {path}: the relations of this export cannot be read ({escape_control_characters(error)}): "
            f"export it again, or move {relation_path} away to use only the entities"
        ) from None


def open_parquet_input(path: Location) -> Path | pa.NativeFile:
    return path.open_input_file() if isinstance(path, RemotePath) else path
