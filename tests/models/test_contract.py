"""The contract that every model must satisfy."""

import math
from itertools import permutations

import numpy as np
import pytest
import torch
import xarray
from torch.nn.functional import pad, softplus

import bigkge
from bigkge.config.model_names import BUILTIN_MODEL_NAMES
from bigkge.distributed.context import DistributedContext
from bigkge.evaluation.link_prediction import evaluate_link_prediction
from bigkge.evaluation.ranker import Ranker
from bigkge.jobs.train import TrainJobConfig, run_training
from bigkge.kernels.config import NO_TRANSFORM, get_padded_dim
from bigkge.models.registry import MODELS
from bigkge.scoring.triple_scorer import TripleScorer
from bigkge.storage.run_directory import RunDirectory
from bigkge.storage.table_io import create_model_from_snapshot, load_embeddings
from bigkge.training.steps.autograd import AutogradStep
from tests.models.formulas import score_from_export
from tests.support.graphs import create_dataset, split_triples
from tests.support.process_groups import run_on_ranks
from tests.support.ranks import compute_directed_ranks, compute_expected_ranks, rank_test_split
from tests.support.runs import read_directory_bytes, train_and_stop, train_run
from tests.support.steps import copy_table, create_config_and_model, create_random_batch, create_random_table

GROUP_COUNT = 30
GROUP_SIZE = 10
SMALL_SETTINGS = {"dim": 20, "slices": 7, "epochs": 2, "patience": 0, "loss": "softmax", "negatives": 32, "chunk": 16}
GROUPED_MODEL_NAMES = [name for name, model_class in MODELS.items() if model_class.fused_transform == NO_TRANSFORM]

for_every_model = pytest.mark.parametrize("model_name", MODELS)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Triples link only entities of the same group, which even a model without relation parameters can learn."""
    triples = []
    for group in range(GROUP_COUNT):
        first_id = group * GROUP_SIZE
        for head, tail in permutations(range(GROUP_SIZE), 2):
            relation_id = (head + 2 * tail) % 4
            if relation_id < 3:
                triples.append((first_id + head, relation_id, first_id + tail))
    return create_dataset(tmp_path_factory.mktemp("groups"), **split_triples(triples, 40))


def train_and_evaluate(context, dataset_path, output_directory, settings, transport_name="auto"):
    job_config = TrainJobConfig(dataset_path, output_directory, overrides=settings, transport_name=transport_name)
    return run_training(context, job_config)


@pytest.fixture(scope="module", params=MODELS)
def trained_run(request, dataset, tmp_path_factory):
    run = RunDirectory(tmp_path_factory.mktemp("run"))
    train_and_evaluate(DistributedContext(), dataset.path, run.path, SMALL_SETTINGS | {"model": request.param})
    return run


def test_model_flag_lists_every_model():
    assert tuple(MODELS) == BUILTIN_MODEL_NAMES


def test_score_equals_the_formula_on_the_export(trained_run, dataset):
    export = xarray.open_zarr(trained_run.export_path).load()
    trained_model = bigkge.load(trained_run.path)
    entity_names = export["entity"].values
    relation_names = export["relation"].values
    triples = dataset.read_triples("test")
    named_triples = [
        [entity_names[head_id], relation_names[relation_id], entity_names[tail_id]]
        for head_id, relation_id, tail_id in triples
    ]
    expected = [score_from_export(export, *triple) for triple in triples]
    assert np.std(expected) > 1e-3
    np.testing.assert_allclose(trained_model.score(named_triples)["score"], expected, rtol=1e-9, atol=1e-12)
    assert trained_model.score(*named_triples[0]) == pytest.approx(expected[0], rel=1e-9)


def test_predict_evaluate_and_score_agree(trained_run, dataset):
    context = DistributedContext()
    snapshot = trained_run.open_best_snapshot()
    triples = dataset.read_triples("test")[:10]
    ranker = Ranker(context, dataset, triples)
    ranks = ranker.compute_ranks(load_embeddings(context, snapshot), create_model_from_snapshot(snapshot))
    scorer = TripleScorer.from_snapshot(snapshot)
    expected_ranks = compute_directed_ranks(scorer.score_triples, dataset, triples)
    np.testing.assert_array_equal(ranks, expected_ranks)

    trained_model = bigkge.load(trained_run.path)
    entity_names = trained_model.entities.to_pylist()
    relation_names = trained_model.relations.to_pylist()
    for (head_id, relation_id, tail_id), raw_ranks in zip(triples, ranks.raw, strict=True):
        triple = {"head": entity_names[head_id], "relation": relation_names[relation_id], "tail": entity_names[tail_id]}
        for side, direction, raw_rank in zip(("head", "tail"), (-1, 1), raw_ranks, strict=True):
            (expected_score,) = scorer.score_triples(head_id, relation_id, tail_id, direction)
            query = triple | {side: None}
            predictions = trained_model.predict(**query, top=int(raw_rank), keep_known=True).to_pylist()
            assert 0 < predictions[-1].pop("probability") < 1
            assert predictions[-1] == triple | {"score": pytest.approx(expected_score)}


@pytest.mark.parametrize("reciprocal", [False, True])
@for_every_model
def test_ranks_are_exact_among_ties_and_near_ties(dataset, model_name, reciprocal):
    _, model = create_config_and_model(**SMALL_SETTINGS, model=model_name, reciprocal=reciprocal)
    torch.manual_seed(0)
    row_count = model.count_table_rows(dataset.relation_count)
    noise = torch.randn(row_count, model.vectors_per_relation, model.dim) / 4
    relations = model.pack_table(model.unpack_table(noise), dataset.relation_count)
    duplicates = torch.randn(40, model.dim)[torch.randint(40, (dataset.entity_count,))] / 4
    near_duplicates = duplicates * (1 + 1e-6 * torch.randn_like(duplicates))
    block_size = 65
    for entities in (duplicates, near_duplicates, duplicates * 0):
        tables = (entities, relations)
        expected = compute_expected_ranks(dataset, model, tables)
        for ranks in run_on_ranks(2, rank_test_split, dataset.path, model, tables, block_size, thread_count=2):
            np.testing.assert_array_equal(ranks, expected)


def compute_triple_loss(config, scores, log_weights):
    """`scores` are the target's and then the negatives'. `log_weights` has one value for each negative."""
    if config.loss == "margin":
        return (config.margin - scores[0] + scores[1]).relu()
    positive_logit = config.temperature * scores[:1]
    negative_logits = config.temperature * scores[1:]
    if config.loss == "softmax":
        return -torch.cat([positive_logit, negative_logits + log_weights]).log_softmax(0)[0]
    shift = config.temperature * config.margin
    adversarial_weights = (negative_logits + log_weights).detach().softmax(0)
    return softplus(-positive_logit[0] - shift) + adversarial_weights @ softplus(negative_logits + shift)


def compute_ungrouped_loss(config, model, entities, relations, batch):
    """Sum the losses of the triples one by one. Every chunk of `batch` must have the same negatives."""
    model = model.bind_shared_parameters(relations)
    anchor_ids, target_ids, negative_ids = (ids.tolist() for ids in batch.split_entity_ids())
    total_loss = 0
    for i, (anchor_id, target_id) in enumerate(zip(anchor_ids, target_ids, strict=True)):
        if config.loss == "margin":
            triple_negative_ids = [negative_ids[i]]
        else:
            shared_ids = negative_ids[: config.negative_count]
            triple_negative_ids = [negative_id for negative_id in shared_ids if negative_id != target_id]
        log_weights = [0.0] * len(triple_negative_ids)
        if batch.self_loop_weights[i] > 0 and anchor_id != target_id:
            triple_negative_ids.append(anchor_id)
            log_weights.append(math.log(batch.self_loop_weights[i]))
        scores = model.score_target(
            entities[anchor_id, 0],
            relations[batch.relation_ids[i]],
            int(batch.directions[i]),
            entities[[target_id, *triple_negative_ids], 0],
        )
        total_loss += compute_triple_loss(config, scores, torch.tensor(log_weights))
    return total_loss


@pytest.mark.parametrize(
    ("loss", "self_loop_weight"), [("margin", 0.0), ("softmax", 0.0), ("softmax", 2.0), ("sigmoid", 2.0)]
)
@pytest.mark.parametrize("model_name", GROUPED_MODEL_NAMES)
def test_grouping_by_relation_preserves_the_gradient(model_name, loss, self_loop_weight):
    """At a tiny learning rate the order of updates is irrelevant, so they add up to the gradient of the summed loss."""
    dim = 5
    entity_count = 30
    relation_count = 6
    config, model = create_config_and_model(
        model=model_name,
        dim=dim,
        slices=7,
        loss=loss,
        optimizer="sgd",
        rate=1e-9,
        chunk=16,
        batch=16,
        negatives=16,
        penalty=0.0,
        loop_weight=self_loop_weight,
    )
    torch.manual_seed(0)
    batch = create_random_batch(config, 90, entity_count, relation_count)
    if loss != "margin":  # grouping moves triples between chunks, so every chunk gets the same negatives
        _, _, negative_ids = batch.split_entity_ids()
        negative_ids.view(-1, config.negative_count)[1:] = negative_ids[: config.negative_count]
    row_count = relation_count + model.shared_row_count
    entity_table = copy_table(create_random_table(entity_count, 1, dim, torch.clone), torch.float64)
    relation_table = copy_table(
        create_random_table(row_count, model.vectors_per_relation, dim, torch.clone), torch.float64
    )
    relation_table.values.mul_(0.25)  # so that no constraint is active
    entities = entity_table.values[..., :dim].clone().requires_grad_()
    relations = relation_table.values[..., :dim].clone().requires_grad_()
    expected_loss = compute_ungrouped_loss(config, model, entities, relations, batch)
    expected_loss.backward()

    shared_row_ids = torch.arange(relation_count, row_count, dtype=torch.int32)
    batch = batch._replace(relation_ids=torch.cat([batch.relation_ids, shared_row_ids]))
    actual_loss = AutogradStep(model, config)(entity_table, relation_table, batch)

    assert float(actual_loss) == pytest.approx(float(expected_loss.detach()), rel=1e-5)
    padding = (0, get_padded_dim(dim) - dim)
    for table, initial in [(entity_table, entities), (relation_table, relations)]:
        actual_gradient = (pad(initial.detach(), padding) - table.values) / config.learning_rate
        torch.testing.assert_close(actual_gradient, pad(initial.grad, padding), atol=1e-3, rtol=1e-3)


@for_every_model
def test_default_settings_learn_a_small_graph(dataset, tmp_path, model_name):
    report = train_and_evaluate(DistributedContext(), dataset.path, tmp_path, {"model": model_name, "epochs": 15})
    assert report["filtered"]["mr"] < dataset.entity_count / 10  # random scores give entity_count / 2


@for_every_model
def test_sigmoid_loss_learns_a_small_graph(dataset, tmp_path, model_name):
    settings = SMALL_SETTINGS | {"model": model_name, "loss": "sigmoid", "margin": 0.5, "epochs": 12, "rate": 0.08}
    report = train_and_evaluate(DistributedContext(), dataset.path, tmp_path, settings)
    assert report["filtered"]["mr"] < dataset.entity_count / 4


@pytest.mark.parametrize(
    ("model_name", "transport_name"),
    [*((name, "exchange") for name in MODELS), *((name, "shared") for name in ("transh", "complex", "lfm", "se"))],
)
def test_two_ranks_learn_and_export_the_evaluated_model(dataset, tmp_path, model_name, transport_name):
    settings = SMALL_SETTINGS | {"model": model_name, "epochs": 12, "chunk": 64, "rate": 0.08}
    report, _ = run_on_ranks(2, train_and_evaluate, dataset.path, tmp_path, settings, transport_name)
    assert report["filtered"]["mr"] < dataset.entity_count / 4

    context = DistributedContext()
    snapshot = RunDirectory(tmp_path).open_best_snapshot()
    embeddings = load_embeddings(context, snapshot)
    model = create_model_from_snapshot(snapshot)
    assert evaluate_link_prediction(context, embeddings, model, dataset, "test") == report


@for_every_model
def test_resumed_run_equals_an_uninterrupted_run(dataset, tmp_path, model_name):
    settings = SMALL_SETTINGS | {"model": model_name, "epochs": 1}
    uninterrupted_run = train_run(tmp_path / "uninterrupted", settings, dataset.path)
    stopped_run = train_and_stop(tmp_path / "stopped", 7, settings, source=dataset.path)
    resumed_run = train_run(stopped_run.path, settings, dataset.path)
    assert read_directory_bytes(resumed_run.export_path) == read_directory_bytes(uninterrupted_run.export_path)
