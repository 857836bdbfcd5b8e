from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigkge.config.overrides import load_presets
from bigkge.config.training_config import create_config
from bigkge.distributed.context import DistributedContext
from bigkge.training.defaults import resolve_config
from bigkge.training.gpu_defaults import GpuResources, apply_gpu_defaults, get_gpu_defaults
from tests.support.gpus import GPU, H100_MEMORY_BYTES, simulate_gpu

# The numbers of entities and of training triples.
FB15K_237 = (14_541, 272_115)
FB5M = (5_385_322, 19_193_556)
UMLS = (135, 5216)


def get_defaults(overrides, graph, memory_bytes=H100_MEMORY_BYTES, gpu_count=1):
    return get_gpu_defaults(resolve_config(overrides, *graph), overrides, *graph, GpuResources(memory_bytes, gpu_count))


def test_complex_on_a_small_graph_scores_every_entity_at_the_record_size():
    defaults = get_defaults({"model": "complex"}, FB15K_237)
    assert (defaults["dim"], defaults["loss"], defaults["chunk"]) == (2000, "full-softmax", 1024)


@pytest.mark.parametrize("graph", [FB15K_237, FB5M])
def test_default_model_gets_a_larger_dim_and_thousands_of_negatives(graph):
    defaults = get_defaults({}, graph)
    assert defaults["dim"] > resolve_config({}, *graph).dim
    assert defaults["negatives"] >= 2000


def test_small_gpu_gets_a_smaller_size():
    overrides = {"model": "complex"}
    assert get_defaults(overrides, FB15K_237, 8 * 10**9)["dim"] < get_defaults(overrides, FB15K_237)["dim"]


def test_dim_grows_only_if_the_table_fits_on_the_gpus():
    assert get_defaults({}, FB5M, 4 * 10**9)["dim"] == resolve_config({}, *FB5M).dim
    assert get_defaults({}, FB5M, 4 * 10**9, gpu_count=4)["dim"] == 128


@pytest.mark.parametrize(
    "overrides",
    [
        {"negatives": 64},
        {"loss": "margin"},
        {"model": "rescal"},
        {"distance": "l1"},
        load_presets()["paper-fb5m-transh"],
    ],
)
def test_other_recipes_are_unchanged(overrides):
    assert get_defaults(overrides, FB5M) == {}


def test_tiny_graph_is_unchanged():
    assert get_defaults({"model": "complex"}, UMLS) == {}


@given(
    overrides=st.fixed_dictionaries(
        {"model": st.sampled_from(["transh", "transe", "complex", "distmult", "rotate", "pairre"])},
        optional={
            "dim": st.sampled_from([2, 100, 4000]),
            "epochs": st.integers(1, 1000),
            "chunk": st.integers(1, 4096),
            "loss": st.sampled_from(["softmax", "full-softmax", "sigmoid"]),
        },
    ),
    entity_count=st.integers(2000, 10**8),
    density=st.integers(1, 100),
    memory_bytes=st.integers(2 * 10**9, 200 * 10**9),
)
def test_defaults_are_valid_and_keep_explicit_settings(overrides, entity_count, density, memory_bytes):
    graph = (entity_count, entity_count * density)
    cpu_config = resolve_config(overrides, *graph)
    config = create_config(cpu_config.to_dict() | get_defaults(overrides, graph, memory_bytes))
    assert overrides.items() <= config.to_dict().items()
    assert config.dim >= cpu_config.dim
    assert 2000 <= config.get_negative_sharing(entity_count)[1] <= entity_count


def test_only_a_gpu_job_changes_its_config_and_says_so(capsys):
    entity_count, triple_count = FB5M
    dataset = SimpleNamespace(entity_count=entity_count, count_triples=lambda split: triple_count)
    cpu_config = resolve_config({}, *FB5M)
    assert apply_gpu_defaults(DistributedContext(), cpu_config, {}, dataset) == cpu_config
    assert capsys.readouterr().err == ""
    with simulate_gpu():
        config = apply_gpu_defaults(DistributedContext(device=GPU), cpu_config, {}, dataset)
    assert (config.dim, config.negative_count) == (128, 2048)
    assert "Defaults for a GPU with 85 GB: dim 128 (CPU: 64)" in capsys.readouterr().err
