"""`bigkge.fit`: the training job, called from Python."""

from contextlib import ExitStack
from typing import Any

from bigkge.config.overrides import merge_overrides, validate_overrides
from bigkge.config.read_options import ReadOptions
from bigkge.distributed.context import init_single_process
from bigkge.inference.python_errors import name_python_parameters
from bigkge.inference.temporary_run import TemporaryRun
from bigkge.inference.trained_model import DeviceName, PathArgument, PositiveInt32, TrainedModel
from bigkge.jobs.train import TrainJobConfig, run_training
from bigkge.readers.sources import normalize_source
from bigkge.storage.output_paths import require_unreserved_job_path
from bigkge.utils.argument_checks import convert_numpy_scalar, validate_argument, validate_optional_path
from bigkge.utils.locations import validate_optional_location
from bigkge.utils.parallel import use_one_torch_thread


@name_python_parameters()
def fit(
    data: Any,
    out: PathArgument | None = None,
    *,
    preset: str | None = None,
    config: PathArgument | None = None,
    init: PathArgument | TrainedModel | None = None,
    labels: PathArgument | None = None,
    evaluate: bool = True,
    threads: int | None = None,
    device: DeviceName = "auto",
    columns: str | None = None,
    separator: str | None = None,
    encoding: str = "utf-8",
    strip: bool | None = None,
    header: bool | None = None,
    drop_incomplete: bool = False,
    weights: bool = True,
    holdout: float = 0.0,
    holdout_seed: int = 0,
    exclude_pairs: PathArgument | None = None,
    **settings: Any,
) -> TrainedModel:
    """Run `bigkge train` in this process, on a path, a table, a data frame, an (n, 3) array or a list of triples.

    `data` may also be a dict of `train`, `valid` and `test`, each in one of those forms.

    Each keyword is the flag of the same name. `settings` are the hyperparameters, such as `model`, `dim` and `epochs`.
    Without `out`, the run is in a temporary directory, which is deleted when the returned model is garbage-collected.
    """
    device = validate_argument(device, "device", DeviceName)
    threads = validate_argument(threads, "threads", PositiveInt32 | None)
    evaluate = validate_argument(evaluate, "evaluate", bool)
    preset = validate_argument(preset, "preset", str | None)
    config_path = validate_optional_path(config, "config")
    settings = {name: convert_numpy_scalar(value) for name, value in settings.items()}
    overrides = merge_overrides(preset, config_path, validate_overrides(settings, "fit"))
    source = normalize_source(data)
    read_options = ReadOptions(
        columns=validate_argument(columns, "columns", str | None),
        separator=validate_argument(separator, "separator", str | None),
        encoding=validate_argument(encoding, "encoding", str),
        strip=validate_argument(strip, "strip", bool | None),
        header=validate_argument(header, "header", bool | None),
        drop_incomplete=validate_argument(drop_incomplete, "drop_incomplete", bool),
        weights=validate_argument(weights, "weights", bool),
        holdout=validate_argument(holdout, "holdout", float),
        holdout_seed=validate_argument(holdout_seed, "holdout_seed", int),
        exclude_pairs=validate_optional_location(exclude_pairs, "exclude_pairs"),
    )
    init_path = init.path if isinstance(init, TrainedModel) else validate_optional_location(init, "init")
    labels_path = validate_optional_location(labels, "labels")
    run_path = validate_optional_path(out, "out")
    if run_path is not None:
        require_unreserved_job_path(run_path)

    with ExitStack() as cleanup, use_one_torch_thread():
        temporary_run = None
        if run_path is None:
            temporary_run = TemporaryRun()
            run_path = temporary_run.path
            cleanup.callback(temporary_run.delete_directory)
        job_config = TrainJobConfig(
            source,
            run_path,
            overrides=overrides,
            read_options=read_options,
            evaluate=evaluate,
            init_path=init_path,
            labels_path=labels_path,
        )
        report = run_training(init_single_process("fit", device, threads), job_config)
        model = TrainedModel(run_path) if temporary_run is None else TrainedModel.from_temporary_run(temporary_run)
        model.metrics = report
        cleanup.pop_all()
    return model
