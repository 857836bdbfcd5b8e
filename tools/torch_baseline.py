"""TransH and ComplEx in plain PyTorch, as throughput baselines: embedding lookups, autograd and `torch.optim`."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding, normalize

from bigkge.config.training_config import TrainingConfig
from bigkge.models.functional import compute_moduli, multiply_complex
from bigkge.parameter_server.batch import TrainingBatch
from bigkge.training.trainer import Trainer
from tools.timing import measure_seconds

BATCH_SIZES = (1 << 14, 1 << 17, 1 << 20)
TIMED_BATCH_COUNT = 8


class NaiveTransH(nn.Module):
    """The squared distance of a triple is |x - (w.x) w + d|^2, with x = anchor - target, normal w and translation d."""

    def __init__(self, entity_count: int, relation_count: int, config: TrainingConfig) -> None:
        super().__init__()
        self.config = config
        self.entities = nn.Embedding(entity_count, config.dim, sparse=True)
        self.translations = nn.Embedding(relation_count, config.dim, sparse=True)
        self.normals = nn.Embedding(relation_count, config.dim, sparse=True)

    def forward(self, batch: TrainingBatch) -> Tensor:
        """Return the summed loss of `batch`."""
        anchor_ids, target_ids, negative_ids = batch.split_entity_ids()
        anchors = self.entities(anchor_ids)
        negatives = self.entities(negative_ids)
        d = self.translations(batch.relation_ids) * batch.directions[:, None]
        w = normalize(self.normals(batch.relation_ids), dim=-1)
        positive_distances = _compute_squared_norm(_project(anchors - self.entities(target_ids), w) + d)
        if self.config.loss == "margin":
            negative_distances = _compute_squared_norm(_project(anchors - negatives, w) + d)
            return (self.config.margin + positive_distances - negative_distances).relu().sum()

        negative_distances = self._compute_shared_negative_distances(_project(anchors, w) + d, w, negatives)
        distances = torch.cat([positive_distances[:, None], negative_distances], dim=1)
        logits = -self.config.temperature * distances.clamp(min=1e-12).sqrt()
        return -logits.log_softmax(dim=1)[:, 0].sum()

    def _compute_shared_negative_distances(self, queries: Tensor, normals: Tensor, negatives: Tensor) -> Tensor:
        """Return (batch_size, negative_count): |q|^2 + |e|^2 - (w.e)^2 - 2 (q - (w.q) w).e for query q, negative e."""
        config = self.config
        q = queries.view(-1, config.chunk_size, config.dim)
        w = normals.view(-1, config.chunk_size, config.dim)
        e = negatives.view(-1, config.negative_count, config.dim).mT
        squared_norms = q.square().sum(-1, keepdim=True) + e.square().sum(1, keepdim=True) - (w @ e).square()
        return (squared_norms - 2 * _project(q, w) @ e).flatten(0, 1)


class PlainComplEx(nn.Module):
    """ComplEx with reciprocal relations: the softmax over all entities, relation prediction and N3."""

    def __init__(self, entity_count: int, relation_row_count: int, config: TrainingConfig) -> None:
        super().__init__()
        self.config = config
        scale = config.initial_norm / config.dim**0.5
        self.entities = nn.Parameter(scale * torch.randn(entity_count, config.dim))
        self.relations = nn.Parameter(scale * torch.randn(relation_row_count, config.dim))

    def forward(self, batch: TrainingBatch) -> Tensor:
        """Return the summed loss of `batch`."""
        anchor_ids, target_ids, _ = batch.split_entity_ids()
        relation_ids = batch.relation_ids[: len(anchor_ids)]
        anchors = embedding(anchor_ids, self.entities)
        targets = embedding(target_ids, self.entities)
        relations = embedding(relation_ids, self.relations)
        entity_logits = multiply_complex(anchors, relations) @ self.entities.T
        relation_logits = multiply_complex(targets, anchors, -1) @ self.relations.T
        entity_loss = cross_entropy(entity_logits, target_ids.long(), reduction="sum")
        relation_loss = cross_entropy(relation_logits, relation_ids.long(), reduction="sum")
        n3 = compute_moduli(torch.cat([anchors, relations, targets])).pow(3).sum()
        return entity_loss + self.config.relation_weight * relation_loss + self.config.n3_weight * n3


def measure_plain_complex_throughput(trainer: Trainer) -> float:
    """Return the triples per second of one epoch of the trainer's chunks, with Adagrad and TF32, less sampling."""
    config = trainer.config
    dataset = trainer.dataset
    with trainer.context.device:
        model = PlainComplEx(dataset.entity_count, trainer.model.count_table_rows(dataset.relation_count), config)
    train_batches = partial(_train_batches, model, torch.optim.Adagrad(model.parameters(), lr=config.learning_rate))
    triple_count = dataset.count_triples("train")
    batches = list(trainer.sample_batches(range(triple_count), config.chunk_size))
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        measure_seconds(train_batches, batches[:TIMED_BATCH_COUNT])  # Warm up, and wait for the device.
        return triple_count / measure_seconds(train_batches, batches)
    finally:
        torch.set_float32_matmul_precision(previous_precision)


def measure_naive_throughput(trainer: Trainer) -> float:
    """Return TransH's triples per second with sparse SGD and the trainer's loss, at the best of BATCH_SIZES.

    Sampling is not timed.
    """
    with trainer.context.device:
        model = NaiveTransH(trainer.dataset.entity_count, trainer.dataset.relation_count, trainer.config)
    train_batches = partial(_train_batches, model, torch.optim.SGD(model.parameters(), lr=1e-6))

    throughputs = []
    for batch_size in BATCH_SIZES:
        triple_count = min(TIMED_BATCH_COUNT * batch_size, trainer.dataset.count_triples("train"))
        batches = list(trainer.sample_batches(range(triple_count), batch_size))
        measure_seconds(train_batches, batches[:1])  # Warm up, and wait for the device.
        throughputs.append(triple_count / measure_seconds(train_batches, batches))
    return max(throughputs)


def _train_batches(model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[TrainingBatch]) -> None:
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def _project(vectors: Tensor, normals: Tensor) -> Tensor:
    return vectors - (normals * vectors).sum(-1, keepdim=True) * normals


def _compute_squared_norm(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1)
