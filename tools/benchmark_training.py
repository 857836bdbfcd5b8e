"""Time training and ranking on a prepared dataset, in one process or under torchrun, and print the result as JSON.

    python -m tools.benchmark_training DATASET --preset paper-fb5m-transh --epochs 3

Training is timed for complete epochs from the initial values. The time includes streaming and sampling, and excludes
kernel compilation.
"""

import argparse
import json
from functools import partial
from pathlib import Path

from bigkge.cli.arguments import add_config_flags, add_hardware_flags, get_config_flags
from bigkge.config.overrides import merge_overrides
from bigkge.config.training_config import ConfigOverrides
from bigkge.distributed.context import DistributedContext, init_distributed, shutdown_distributed
from bigkge.evaluation.link_prediction import evaluate_link_prediction
from bigkge.evaluation.metrics import Report
from bigkge.graph.dataset import Dataset
from bigkge.training.defaults import resolve_dataset_config
from bigkge.training.loop import get_sync_interval
from bigkge.training.trainer import Traffic, Trainer
from bigkge.utils.partitioning import split_range
from tools.arguments import create_parser
from tools.timing import measure_seconds, time_call

WARMUP_TRAINING_TRIPLES = 10_000
WARMUP_RANKING_TRIPLES = 2


def create_compiled_trainer(
    context: DistributedContext, dataset: Dataset, overrides: ConfigOverrides, transport_name: str = "auto"
) -> Trainer:
    """Return a trainer whose kernels are compiled and whose tables have their initial values."""
    config = resolve_dataset_config(overrides, dataset)
    trainer = Trainer(context, dataset, config, transport_name)
    trainer.initialize_tables()
    trainer.train_range(range(min(trainer.total_triples, WARMUP_TRAINING_TRIPLES)))
    trainer.initialize_tables()
    trainer.total_traffic = Traffic()
    context.barrier()
    return trainer


def measure_training_throughput(trainer: Trainer) -> float:
    """Train all epochs, with the sync interval of the training loop, and return the triples per second."""
    intervals = split_range(range(trainer.total_triples), get_sync_interval(trainer))

    def train_intervals() -> None:
        for positions in intervals:
            trainer.train_range(positions)

    return trainer.total_triples / measure_seconds(train_intervals)


def measure_ranking(trainer: Trainer, split: str, limit: int | None) -> Report:
    """Return the filtered metrics, with `seconds` and `scores_per_second`. The time includes building the filter."""
    dataset = trainer.dataset
    embeddings = trainer.get_embeddings()
    evaluate_split = partial(evaluate_link_prediction, trainer.context, embeddings, trainer.model, dataset, split)
    evaluate_split(WARMUP_RANKING_TRIPLES)
    report, seconds = time_call(evaluate_split, limit)
    score_count = report["queries"] * dataset.entity_count
    return report["filtered"] | {"seconds": seconds, "scores_per_second": score_count / seconds}


def add_override_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset")
    add_config_flags(parser)


def get_overrides(args: argparse.Namespace) -> ConfigOverrides:
    return merge_overrides(args.preset, None, get_config_flags(args))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--split", choices=("valid", "test"), help="rank this split after training")
    parser.add_argument("--limit", type=int, help="maximum number of triples to rank")
    add_override_flags(parser)
    add_hardware_flags(parser)
    args = parser.parse_args()

    context = init_distributed(args.device, args.threads, keep_every_rank=args.transport == "exchange")
    if context is None:
        return
    trainer = create_compiled_trainer(context, Dataset(args.dataset), get_overrides(args), args.transport)
    throughput = measure_training_throughput(trainer)
    result = {"triples_per_second": throughput, "training_seconds": trainer.total_triples / throughput}
    traffic = trainer.total_traffic
    result |= {"bytes_per_triple": traffic.bytes_per_triple, "wait_fraction": traffic.wait_fraction}
    if args.split:
        result |= measure_ranking(trainer, args.split, args.limit)
    if context.rank == 0:
        print(json.dumps(result))
    shutdown_distributed(context)


if __name__ == "__main__":
    main()
