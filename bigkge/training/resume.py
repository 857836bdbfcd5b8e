"""Which config a job trains with, and whether it may continue the run in its output directory."""

from bigkge.config.training_config import ConfigOverrides, TrainingConfig, load_stored_config
from bigkge.errors import InputError
from bigkge.graph.dataset import Dataset
from bigkge.storage.run_directory import RunDirectory, RunMetadata
from bigkge.training.checkpoint_selection import list_resumable_checkpoints
from bigkge.training.defaults import resolve_config, resolve_dataset_config
from bigkge.utils.locations import Location


def resolve_run_config(run: RunDirectory, dataset: Dataset, overrides: ConfigOverrides) -> TrainingConfig:
    """Return the config for `run`. Raise InputError if the run has a model that this config or dataset cannot continue.

    A setting that was explicit neither then nor now keeps its stored value, even if the defaults have changed since.
    """
    triple_count = dataset.count_triples("train")
    if not run.has_model():
        return resolve_dataset_config(overrides, dataset)

    metadata = read_run_metadata(run)
    stored_config = load_stored_config(metadata.stored_config, run.path)
    stored_defaults = {
        name: value for name, value in stored_config.to_dict().items() if name not in metadata.explicit_settings
    }
    config = resolve_config(stored_defaults | overrides, dataset.entity_count, triple_count)
    check_resume_compatible(run.path, stored_config, metadata.fingerprint, config, dataset)
    if config.epochs < stored_config.epochs and run.read_state() == "finished":
        raise InputError(
            f"{run.path} has finished with epochs {stored_config.epochs} (now {config.epochs}): "
            f"give --epochs {stored_config.epochs} or more, or choose another --out"
        )
    list_resumable_checkpoints(run, config.epochs, triple_count)  # raises before the run is modified
    return config


def create_run_metadata(
    run: RunDirectory, dataset: Dataset, config: TrainingConfig, overrides: ConfigOverrides
) -> RunMetadata:
    is_inside_run = dataset.path == run.dataset_path.resolve()
    return RunMetadata(
        stored_config=config.to_dict(),
        fingerprint=dataset.fingerprint,
        dataset_path=run.dataset_path.name if is_inside_run else str(dataset.path),
        explicit_settings=sorted(overrides),
    )


def check_resume_compatible(
    path: Location, stored_config: TrainingConfig, stored_fingerprint: str, config: TrainingConfig, dataset: Dataset
) -> None:
    """Raise InputError unless `dataset` and `config` equal those stored at `path`. Only `epochs` may differ."""
    if stored_fingerprint != dataset.fingerprint:
        raise InputError(
            f"{path} was trained on other data than {dataset.path}: give its original --data, or choose another --out"
        )
    stored_settings = stored_config.to_dict()
    changes = []
    for name, value in config.to_dict().items():
        stored_value = stored_settings[name]
        if name != "epochs" and value != stored_value:
            changes.append(f"{name} {stored_value} (now {value})")
    if changes:
        raise InputError(f"{path} was started with {', '.join(changes)}: repeat its settings, or choose another --out")


def read_run_metadata(run: RunDirectory) -> RunMetadata:
    """Return the metadata of a run that has a model. A deleted run.json is reconstructed from the model."""
    metadata = run.read_metadata()
    if metadata is not None:
        return metadata
    snapshot = run.open_best_snapshot()
    return RunMetadata(stored_config=snapshot.config.to_dict(), fingerprint=snapshot.fingerprint, dataset_path="")
