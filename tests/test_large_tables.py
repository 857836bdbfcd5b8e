"""The kernels address the last rows of a table with more than 2^32 floats, which is backed by a sparse file."""

import numpy as np
import pytest
import torch

from bigkge.distributed.context import CPU
from bigkge.kernels.config import get_padded_dim
from bigkge.parameter_server.row_codec import CpuRowCodec, Damping
from bigkge.parameter_server.table import EmbeddingTable
from bigkge.scoring.queries import Queries
from bigkge.scoring.scanner import CpuScanner
from bigkge.training.steps.selection import create_kernel_config, select_step
from tests.support.configs import SETTINGS_BY_LOSS, SOFTMAX_SETTINGS
from tests.support.steps import create_config_and_model, create_random_batch, create_random_table

DIM = SOFTMAX_SETTINGS["dim"]
ROW_COUNT = 50
ROW_OFFSET = (1 << 32) // get_padded_dim(DIM)
LAST_ROWS = slice(ROW_OFFSET, None)


@pytest.fixture
def small_table():
    torch.manual_seed(0)
    return create_random_table(ROW_COUNT, 1, DIM, lambda values: values)


@pytest.fixture
def large_table(tmp_path, small_table):
    """A table whose rows from `ROW_OFFSET` on equal `small_table`."""

    def allocate_sparse(shape):
        path = tmp_path / "sparse.bin"
        zeros = torch.from_numpy(np.memmap(path, np.float32, "w+", shape=shape))
        path.unlink()
        return zeros

    table = EmbeddingTable.allocate(ROW_OFFSET + ROW_COUNT, 1, DIM, allocate_sparse)
    table.select_rows(LAST_ROWS).copy_(small_table)
    return table


@pytest.mark.parametrize("loss", SETTINGS_BY_LOSS)
def test_step_updates_last_rows(small_table, large_table, loss):
    config, model = create_config_and_model(**SETTINGS_BY_LOSS[loss])
    step = select_step(model, config, CPU, ROW_OFFSET + ROW_COUNT, 1)
    batch = create_random_batch(config, triple_count=40, entity_count=ROW_COUNT, relation_count=3)
    relation_table = create_random_table(3, model.vectors_per_relation, DIM, model.constrain_relations)
    initial_values = small_table.values.clone()
    step(small_table, relation_table.clone(), batch)
    step(large_table, relation_table, batch._replace(entity_ids=batch.entity_ids + ROW_OFFSET))
    assert not torch.equal(small_table.values, initial_values)
    torch.testing.assert_close(large_table.select_rows(LAST_ROWS), small_table)


def test_codec_packs_and_updates_last_rows(small_table, large_table):
    codec = CpuRowCodec(vectors_per_row=1, dim=DIM, optimizer="adagrad")
    ids = torch.randint(ROW_COUNT, (80,), dtype=torch.int32)
    message = codec.pack_rows(small_table, ids)
    assert torch.equal(codec.pack_rows(large_table, ids + ROW_OFFSET), message)
    damping = Damping(stiffness=1, minimum=0.5)
    codec.apply_deltas(small_table, ids, message, message, damping)
    codec.apply_deltas(large_table, ids + ROW_OFFSET, message, message, damping)
    torch.testing.assert_close(large_table.select_rows(LAST_ROWS), small_table)


def test_scanner_scores_last_rows(small_table, large_table):
    config, model = create_config_and_model(**SOFTMAX_SETTINGS)
    scanner = CpuScanner(create_kernel_config(model, config)._replace(use_adagrad=False))
    entity_rows = small_table.values[:, 0]
    relation_table = create_random_table(1, model.vectors_per_relation, DIM, model.constrain_relations).values
    queries = Queries(
        anchors=entity_rows[:1],
        relation_table=relation_table,
        relation_ids=torch.zeros(1, dtype=torch.int32),
        directions=torch.ones(1),
    )
    query_ids = torch.zeros(ROW_COUNT, dtype=torch.int64)
    row_ids = torch.arange(ROW_COUNT) + ROW_OFFSET
    distances = scanner.score_pairs_fp64(queries, large_table.values[:, 0], query_ids, row_ids)
    expected = -model.score(entity_rows[0].double(), relation_table[0].double(), entity_rows.double())
    torch.testing.assert_close(distances, expected)
