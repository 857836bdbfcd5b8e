"""Train on many `exchange` ranks in one process, and print the validation metrics and the traffic as JSON.

    python -m tools.simulate_ranks DATASET --ranks 64 [--step N] [hyperparameter flags]

Each rank is a thread that runs the real transport. Only the collectives are replaced, by copies between the threads.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor

from bigkge.cli.arguments import parse_positive_int
from bigkge.config.training_config import TrainingConfig
from bigkge.distributed.context import AllToAllMessage, DistributedContext, Transfer
from bigkge.evaluation.link_prediction import evaluate_link_prediction
from bigkge.graph.dataset import Dataset
from bigkge.parameter_server.table import ShardedEmbeddings
from bigkge.training.defaults import resolve_dataset_config
from bigkge.training.loop import get_sync_interval
from bigkge.training.trainer import Trainer
from bigkge.utils.partitioning import split_range
from tools.arguments import create_parser
from tools.benchmark_training import add_override_flags, get_overrides


class ThreadGroup:
    def __init__(self, world_size: int) -> None:
        self._values: list[Any] = [None] * world_size
        self._gathered: list[Any] = []
        self.barrier = threading.Barrier(world_size, action=self._copy_values)

    def all_gather(self, rank: int, value: Any) -> list[Any]:
        self._values[rank] = value
        self.barrier.wait()
        return self._gathered

    def _copy_values(self) -> None:
        self._gathered = list(self._values)


@dataclass(kw_only=True)
class SimulatedContext(DistributedContext):
    group: ThreadGroup

    @override
    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(torch.stack(self.group.all_gather(self.rank, tensor.clone())).sum(0))

    @override
    def start_all_to_all(self, message: AllToAllMessage) -> Transfer:
        self.sent_byte_count += message.count_remote_bytes(self.rank)
        parts_by_source = self.group.all_gather(self.rank, message.rows.clone().split(message.send_counts))
        return Transfer(self, torch.cat([parts[self.rank] for parts in parts_by_source]), None)


def train_rank(
    context: SimulatedContext, dataset: Dataset, config: TrainingConfig, step_size: int | None
) -> tuple[Trainer, ShardedEmbeddings]:
    try:
        trainer = Trainer(context, dataset, config, "exchange", step_size)
        trainer.initialize_tables()
        for positions in split_range(range(trainer.total_triples), get_sync_interval(trainer)):
            trainer.train_range(positions)
        return trainer, trainer.get_embeddings()
    except Exception:
        context.group.barrier.abort()
        raise


def simulate_training(dataset: Dataset, config: TrainingConfig, world_size: int, step_size: int | None) -> dict:
    group = ThreadGroup(world_size)
    contexts = [SimulatedContext(rank=rank, world_size=world_size, group=group) for rank in range(world_size)]
    with ThreadPoolExecutor(world_size) as pool:
        results = list(pool.map(lambda context: train_rank(context, dataset, config, step_size), contexts))
    trainer, first_embeddings = results[0]
    entity_table = torch.cat([embeddings.entity_shard for _, embeddings in results])
    embeddings = ShardedEmbeddings(entity_table, first_embeddings.relation_table)
    report = evaluate_link_prediction(DistributedContext(), embeddings, trainer.model, dataset, "valid")
    return report["filtered"] | {"bytes_per_triple": trainer.total_traffic.bytes_per_triple}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--ranks", type=parse_positive_int, required=True, help="number of simulated ranks")
    parser.add_argument("--step", type=parse_positive_int, help="triples per rank between exchanges")
    add_override_flags(parser)
    args = parser.parse_args()

    torch.set_num_threads(1)
    dataset = Dataset(args.dataset)
    config = resolve_dataset_config(get_overrides(args), dataset)
    print(json.dumps(simulate_training(dataset, config, args.ranks, args.step)))


if __name__ == "__main__":
    main()
