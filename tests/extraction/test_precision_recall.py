import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigkge.extraction.precision_recall import compute_curve


@given(labels=st.lists(st.booleans(), min_size=1), missed_count=st.integers(0, 3))
def test_average_precision_is_the_mean_precision_at_each_true_fact(labels, missed_count):
    true_count = sum(labels) + missed_count
    precisions = [sum(labels[:rank]) / rank for rank, label in enumerate(labels, 1) if label]
    curve = compute_curve(np.arange(len(labels)), np.array(labels), true_count)
    assert curve.average_precision == pytest.approx(sum(precisions) / max(1, true_count))
