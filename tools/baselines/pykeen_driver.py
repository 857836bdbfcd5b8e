"""Runs in PyKEEN's own, older interpreter.

Arguments: `import FILE...`, or `train DIRECTORY SETTINGS` with the keyword arguments of `train_model` as JSON.
"""

import json
import math
import sys
import time
from pathlib import Path

import numpy as np
import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import Model, model_resolver
from pykeen.training import SLCWATrainingLoop
from pykeen.triples import CoreTriplesFactory, TriplesFactory

EVALUATION_BATCH_SIZE = 4  # 1 and 32 are no faster on average


def import_files(train_path: str, *held_out_paths: str) -> None:
    start_time = time.perf_counter()
    factory = TriplesFactory.from_path(train_path)
    for path in held_out_paths:
        TriplesFactory.from_path(path, entity_to_id=factory.entity_to_id, relation_to_id=factory.relation_to_id)
    print(f"imported in {time.perf_counter() - start_time} s")


def evaluate_model(model: Model, triples: torch.Tensor, filter_triples: list[torch.Tensor]) -> dict[str, float]:
    start_time = time.perf_counter()
    metrics = RankBasedEvaluator().evaluate(
        model, triples, batch_size=EVALUATION_BATCH_SIZE, additional_filter_triples=filter_triples, use_tqdm=False
    )
    return {"mrr": metrics.get_metric("mrr"), "ranking_seconds": time.perf_counter() - start_time}


def train_model(
    input_directory: Path,
    *,
    model_name: str,
    dim: int,
    batch_size: int,
    optimizer: str,
    learning_rate: float,
    epochs: float,
    test_limit: int | None,
) -> dict[str, float]:
    """Train, rank the first `test_limit` test triples, and return the fields of a `BaselineResult`.

    With `epochs` below 1, train on that fraction of the triples, with embedding tables for the complete graph.
    """
    splits = [torch.from_numpy(np.load(input_directory / f"{name}.npy")).long() for name in ("train", "valid", "test")]
    train_triples, _, test_triples = splits
    all_triples = torch.cat(splits)
    entity_count = int(all_triples[:, [0, 2]].max()) + 1
    relation_count = int(all_triples[:, 1].max()) + 1
    model = model_resolver.make(
        model_name,
        triples_factory=CoreTriplesFactory(train_triples, entity_count, relation_count),
        embedding_dim=dim,
        loss="marginranking",
        random_seed=0,
    )

    def measure_training_seconds(triples: torch.Tensor, epoch_count: int) -> float:
        factory = CoreTriplesFactory(triples, entity_count, relation_count)
        loop = SLCWATrainingLoop(
            model=model, triples_factory=factory, optimizer=optimizer, optimizer_kwargs={"lr": learning_rate}
        )
        start_time = time.perf_counter()
        loop.train(
            factory,
            num_epochs=epoch_count,
            batch_size=batch_size,
            sub_batch_size=batch_size,
            use_tqdm=False,
            pin_memory=False,
        )
        return time.perf_counter() - start_time

    timed_triples = train_triples[: int(min(epochs, 1) * len(train_triples))]
    first_batch = timed_triples[:batch_size]
    epoch_count = math.ceil(epochs)
    # Each call has a fixed overhead. After a warm-up, time a call with one batch and subtract it.
    measure_training_seconds(first_batch, 1)
    overhead_seconds = measure_training_seconds(first_batch, 1)
    result = {
        "training_seconds": measure_training_seconds(timed_triples, epoch_count) - overhead_seconds,
        "triple_count": len(timed_triples) * epoch_count - batch_size,
    }
    ranked_triples = test_triples[:test_limit]
    if len(ranked_triples):
        result |= evaluate_model(model, ranked_triples, splits)
    return result


def main() -> None:
    task, *arguments = sys.argv[1:]
    if task == "import":
        import_files(*arguments)
        return
    input_directory, settings_json = arguments
    print(json.dumps(train_model(Path(input_directory), **json.loads(settings_json))))


if __name__ == "__main__":
    main()
