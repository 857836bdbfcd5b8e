"""The Triton kernels: their results, in the interpreter or on a GPU, and their compilation for an H100."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from bigkge.kernels.config import DISTANCES, KernelConfig, get_padded_dim
from bigkge.scoring.gpu_scanner import GpuScanner
from bigkge.scoring.queries import PackedQueries, Queries
from tests.kernels.gpu import checks
from tests.support.graphs import create_dataset, generate_random_triples, split_triples
from tests.support.steps import create_config_and_model, create_random_batch, create_random_table

MARGIN = {"loss": "margin", "margin": 0.3, "epsilon": 0.1, "optimizer": "sgd", "penalty": 0.25}
SOFTMAX = {"loss": "softmax", "temperature": 2.0, "optimizer": "adagrad", "loop_weight": 0.5}
SMALL_SOFTMAX = SOFTMAX | {"dim": 7, "chunk": 5, "negatives": 16}
STEP_SETTINGS = [
    MARGIN | {"model": "transh", "distance": "squared_l2", "dim": 50},
    MARGIN | {"model": "transh", "distance": "l2", "dim": 7, "optimizer": "adagrad"},
    MARGIN | {"model": "transe", "distance": "l1", "dim": 600, "penalty": 0.0, "unit_entities": True},
    MARGIN | {"model": "unstructured", "distance": "squared_l2", "dim": 20},
    SOFTMAX | {"model": "transh", "distance": "l2", "dim": 70, "chunk": 70, "negatives": 80},
    SOFTMAX | {"model": "transe", "distance": "l1", "dim": 20, "chunk": 16, "negatives": 32},
    SOFTMAX | {"loss": "sigmoid", "model": "transh", "distance": "l2", "dim": 20, "chunk": 9, "negatives": 48},
    SMALL_SOFTMAX | {"model": "transe", "distance": "squared_l2", "unit_entities": True},
    SMALL_SOFTMAX | {"model": "unstructured", "distance": "squared_l2"},
]
RANKING_CASES = [("transh", "l2", 50), ("transh", "l1", 7), ("transe", "squared_l2", 1), ("transe", "l1", 20)]
TRANSFORMED_RANKING_CASES = [("rescal", "l2", 7), ("rotate", "l2", 20), ("affine", "l1", 7), ("hyperplane", "l2", 20)]
ELF_MAGIC = b"\x7fELF"


def format_test_id(settings):
    return "-".join(str(settings[name]) for name in ("loss", "model", "distance", "dim"))


@pytest.fixture(scope="module")
def interpreter_pool():
    """Triton reads TRITON_INTERPRET when it is imported, so the interpreter needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, TRITON_INTERPRET="1"):
            pool.submit(int).result()  # starts the worker
        yield pool


@pytest.fixture(
    params=[pytest.param("interpreter", marks=pytest.mark.triton), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def run_check(request):
    """A function that runs one of `checks` in the interpreter or on the GPU."""
    if request.param == "cuda":
        return lambda check, *arguments: check("cuda", *arguments)
    pool = request.getfixturevalue("interpreter_pool")
    return lambda check, *arguments: pool.submit(check, "cpu", *arguments).result()


@pytest.mark.parametrize("check", [checks.check_sequential_step, checks.check_parallel_step])
@pytest.mark.parametrize("settings", STEP_SETTINGS, ids=format_test_id)
def test_step_matches_autograd(run_check, check, settings):
    run_check(check, settings)


def test_zero_weight_self_loop_does_not_underflow_softmax(run_check):
    run_check(checks.check_zero_weight_self_loop)


@pytest.mark.parametrize(("model_name", "distance", "dim"), [*RANKING_CASES, *TRANSFORMED_RANKING_CASES])
def test_ranks_match_brute_force(run_check, tmp_path, model_name, distance, dim):
    triples = generate_random_triples(600, 250, 3)
    triples[:150, :2] = 0  # one query with many known answers
    dataset = create_dataset(tmp_path, **split_triples(triples, 5))
    run_check(checks.check_ranks, dataset.path, model_name, distance, dim)


class StubH100Driver:
    def get_current_device(self):
        return "stub"

    def get_current_stream(self, device):
        return "stub"

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


@pytest.fixture
def compiled_kernels(monkeypatch):
    """The compiled kernel of each launch. A launch only compiles, for an H100, and runs nothing."""
    kernels = []
    launch = triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernels.append(launch(function, *arguments, warmup=True, **options))

    monkeypatch.setattr(triton.runtime.driver, "_active", StubH100Driver())
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels


@pytest.mark.triton
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", STEP_SETTINGS, ids=format_test_id)
def test_step_compiles_once_for_sm_90(compiled_kernels, settings):
    """Triton would specialize on counts of 1, on multiples of 16, and on the alignment of a batch's slices.

    Weights need no kernel of their own, and no warning is emitted.
    """
    config, model = create_config_and_model(**settings)
    step = checks.create_gpu_step(config, model, entity_count=10**6)
    entities = create_random_table(4, 1, config.dim, model.constrain_entities)
    relations = create_random_table(4, model.vectors_per_relation, config.dim, model.constrain_relations)
    for triple_count in (1, 2, 16, 3 * config.chunk_size + 1):
        batch = create_random_batch(config, triple_count, entity_count=4, relation_count=4)
        step(entities, relations, batch)
        step(entities, relations, batch._replace(weights=torch.ones(triple_count + 1)[1:]))

    assert len({kernel.hash for kernel in compiled_kernels}) == 1
    assert compiled_kernels[0].metadata.enable_fp_fusion
    assert compiled_kernels[0].asm["cubin"].startswith(ELF_MAGIC)


@pytest.mark.triton
@pytest.mark.parametrize(("model_name", "distance", "dim"), RANKING_CASES)
def test_ranking_kernels_compile_for_sm_90(compiled_kernels, model_name, distance, dim):
    vectors_per_relation = 2 if model_name == "transh" else 1
    padded_dim = get_padded_dim(dim)
    kernel_config = KernelConfig(dim, padded_dim, vectors_per_relation, DISTANCES[distance])
    scanner = GpuScanner(kernel_config)
    rows = torch.zeros(4, padded_dim)
    ids = torch.zeros(4, dtype=torch.int32)
    queries = Queries(rows, torch.zeros(1, vectors_per_relation, padded_dim), ids, torch.ones(4))
    packed_queries = PackedQueries(kernel_config, queries, torch.ones(4, dtype=torch.float64), scanner.tile_size)
    lower_bounds, upper_bounds = packed_queries.compute_error_bounds(1.0, scanner.rounding_error)
    certain_counts = torch.zeros(4, dtype=torch.int32)
    ambiguous_pairs = torch.zeros(2, 8, dtype=torch.int32)

    scanner.score_pairs_fp64(queries, rows, ids, ids)
    with patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):  # no kernel runs to fill the results
        scanner.scan(rows, packed_queries, lower_bounds, upper_bounds, certain_counts, ambiguous_pairs)

    assert [kernel.asm["cubin"][:4] for kernel in compiled_kernels] == [ELF_MAGIC, ELF_MAGIC]
