"""Store a tiny dataset, checkpoint and export in the current formats, which every later version must open.

    python -m tools.write_samples

Run it after incrementing a format version. It replaces only the sample of the current versions.
"""

import json
import shutil
import tempfile
from pathlib import Path

from bigkge.config.training_config import ConfigOverrides
from bigkge.distributed.context import DistributedContext
from bigkge.graph.dataset import Dataset
from bigkge.graph.manifest import DATASET_FORMAT_VERSION
from bigkge.jobs.train import TrainJobConfig, run_training
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.snapshot_metadata import SNAPSHOT_FORMAT_VERSION
from bigkge.storage.snapshot_reader import Snapshot
from tools.tsv_files import NamedTriple, write_source

SAMPLES_DIRECTORY = Path(__file__).resolve().parents[1] / "tests" / "samples"
CURRENT_SAMPLE_PATH = SAMPLES_DIRECTORY / f"dataset-{DATASET_FORMAT_VERSION}-snapshot-{SNAPSHOT_FORMAT_VERSION}"
OVERRIDES: ConfigOverrides = {
    "model": "transh",
    "dim": 4,
    "epochs": 2,
    "loss": "margin",
    "optimizer": "elementwise-adagrad",
    "reciprocal": True,
}
ENTITY_NAMES = ["Oslo", "Tromsø", "東京", "007", "NA", "São Paulo"]
OFFSETS_BY_SPLIT = {"train": {"next": 1, "opposite": 3}, "valid": {"next": 2}, "test": {"opposite": 4}}


def generate_cyclic_triples(offset_by_relation: dict[str, int]) -> list[NamedTriple]:
    """For each relation, link entity i to entity i + offset, modulo the entity count."""
    return [
        NamedTriple(head, relation, ENTITY_NAMES[(i + offset) % len(ENTITY_NAMES)])
        for relation, offset in offset_by_relation.items()
        for i, head in enumerate(ENTITY_NAMES)
    ]


def add_weights(triples: list[NamedTriple]) -> list[tuple[str, ...]]:
    """Return a header, and the triples with the weights 1/4, 2/4, 3/4 and so on."""
    rows = [(*triple, str(number / 4)) for number, triple in enumerate(triples, 1)]
    return [(*NamedTriple._fields, "weight"), *rows]


def read_snapshot_values(snapshot: Snapshot) -> dict[str, list[object]]:
    return {name: snapshot.read_array(name).tolist() for name in snapshot.arrays}


def read_run_values(run: RunDirectory) -> dict[str, object]:
    """Return every value in the run's dataset, checkpoint and export, in the layout of `values.json`."""
    dataset = Dataset(run.dataset_path)
    (position,) = run.list_checkpoints()
    weights = {"weights": dataset.read_window_weights(0).tolist()} if dataset.has_weights else {}
    return {
        **weights,
        "train": [column.tolist() for column in dataset.read_window(0)],
        "valid": dataset.read_triples("valid").tolist(),
        "test": dataset.read_triples("test").tolist(),
        "entities": dataset.entity_table(0, dataset.entity_count).to_pydict(),
        "relations": dataset.relation_table.to_pydict(),
        "checkpoint": read_snapshot_values(run.open_checkpoint(position)),
        "export": read_snapshot_values(Snapshot(run.export_path)),
    }


def write_sample(sample_path: Path) -> None:
    shutil.rmtree(sample_path, ignore_errors=True)
    run = RunDirectory(sample_path / "run")
    splits = {split: generate_cyclic_triples(offsets) for split, offsets in OFFSETS_BY_SPLIT.items()}
    with tempfile.TemporaryDirectory() as directory:
        source = write_source(Path(directory), train=add_weights(splits.pop("train")), **splits)
        run_training(DistributedContext(), TrainJobConfig(source, run.path, overrides=OVERRIDES, evaluate=False))
    shutil.rmtree(run.tensorboard_directory)
    (sample_path / "values.json").write_text(json.dumps(read_run_values(run)) + "\n")


def main() -> None:
    write_sample(CURRENT_SAMPLE_PATH)
    print(f"Wrote {CURRENT_SAMPLE_PATH}")


if __name__ == "__main__":
    main()
