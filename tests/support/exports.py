"""Exports with given values, written without training, and their scores computed in numpy."""

import numpy as np
import pyarrow as pa
import torch
import zarr

from bigkge import export
from bigkge.config.training_config import create_config
from bigkge.distributed.context import DistributedContext
from bigkge.models.registry import create_model
from bigkge.storage.snapshot_reader import get_format_version
from bigkge.storage.snapshot_writer import SnapshotContents, write_snapshot
from bigkge.storage.table_io import unpack_relation_table
from bigkge.utils.arrays import create_string_array
from bigkge.utils.partitioning import to_slice
from tests.support.configs import MARGIN_SETTINGS, SOFTMAX_SETTINGS

TRAINING_SETTINGS = {"dim": 32, "epochs": 30, "threads": 1}  # one size for every test, so the kernels compile once
EXPORT_SETTINGS = {
    **MARGIN_SETTINGS,
    **SOFTMAX_SETTINGS,
    "slices": 4,
    "epochs": 1,
    "seed": 0,
    "patience": 0,
    "loop_weight": 0.0,
    "epsilon": 0.001,
}
RELATION_NAMES = ["r0", "r1", "r2", "r3"]
RELATION_TRIPLE_COUNTS = [1, 1, 1, 0]


def write_test_export(path, vectors=None, model="transh", distance="l2", names=None, degrees=None, reciprocal=False):
    """Entities are e0, e1, ... unless `names` is given. Of the relations r0 to r3, the last is untrained."""
    generator = np.random.default_rng(1)
    if vectors is None:
        vectors = generator.normal(size=(len(names) if names else 700, 12))
    entity_count, dim = vectors.shape
    vocabulary = pa.table(
        {
            "name": create_string_array(names or [f"e{row}" for row in range(entity_count)]),
            "degree": np.ones(entity_count, np.int64) if degrees is None else degrees,
        }
    )
    config = create_config(
        EXPORT_SETTINGS | {"model": model, "distance": distance, "dim": dim, "reciprocal": reciprocal}
    )
    relation_arrays, relation_axes = generate_relation_arrays(create_model(config), generator)
    contents = SnapshotContents(
        attributes={
            "format_version": get_format_version(config),
            "model": model,
            "distance": distance,
            "recipe": config.to_dict(),
            "fingerprint": "",
            "progress": {},
        },
        entity_count=entity_count,
        read_vocabulary=lambda start, stop: vocabulary[start:stop],
        read_entity_arrays=lambda rows: {"entity_embedding": vectors[to_slice(rows)].astype(np.float32)},
        relation_arrays=relation_arrays,
        relation_axes=relation_axes,
    )
    write_snapshot(DistributedContext(), path, contents)
    return path


def run_export(model_path, output_path, *flags):
    export.main([str(argument) for argument in (model_path, "--out", output_path, *flags)])


def generate_relation_arrays(model, generator):
    """Return the arrays of a relation table of random unit vectors, and the names of their axes."""
    row_count = model.count_table_rows(len(RELATION_NAMES))
    table = generator.normal(size=(row_count, model.vectors_per_relation, model.dim))
    table /= np.linalg.norm(table, axis=2, keepdims=True)
    arrays, axes = unpack_relation_table(model, torch.from_numpy(table).float())
    arrays["relation"] = np.array(RELATION_NAMES, object)
    arrays["relation_count"] = np.array(RELATION_TRIPLE_COUNTS)
    return arrays, axes


def compute_numpy_scores(path, head_ids, relation_ids, tail_ids):
    """Return the scores of a TransE or TransH export, using only zarr and numpy."""
    group = zarr.open_group(path, mode="r")
    entities = group["entity_embedding"][:].astype(np.float64)
    differences = entities[head_ids] - entities[tail_ids]
    if group.attrs["model"] == "transh":
        normals = group["relation_normal"][:].astype(np.float64)[relation_ids]
        differences = differences - (normals * differences).sum(-1, keepdims=True) * normals
    residuals = differences + group["relation_translation"][:][relation_ids]
    squared_norms = (residuals * residuals).sum(-1)
    distances = {"l1": np.abs(residuals).sum(-1), "l2": np.sqrt(squared_norms), "squared_l2": squared_norms}
    return -distances[group.attrs["distance"]]
