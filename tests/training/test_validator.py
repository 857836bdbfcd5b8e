from hypothesis import given
from hypothesis import strategies as st

from bigkge.training.validator import MIN_SAMPLE_SIZE, plan_validation


@given(st.floats(1e-3, 1e7), st.floats(1e-7, 1), st.floats(0.3, 1e3))
def test_validation_is_minimal_or_under_a_tenth_of_training(training_seconds, ranking_seconds, checkpoint_seconds):
    validation_count, sample_size = plan_validation(training_seconds, ranking_seconds, checkpoint_seconds)
    is_minimal = (validation_count, sample_size) == (1, MIN_SAMPLE_SIZE)
    assert is_minimal or validation_count * sample_size * ranking_seconds <= training_seconds / 10
