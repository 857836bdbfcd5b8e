import json
from pathlib import Path

import msgspec
import pytest

from bigkge.config.training_config import TrainingConfig, load_stored_config
from bigkge.errors import InputError

FIRST_RELEASE_RUN = Path(__file__).parents[1] / "samples/dataset-1-snapshot-1/run/run.json"
FIRST_RELEASE_CONFIG = json.loads(FIRST_RELEASE_RUN.read_text())["recipe"]


def test_stored_config_keeps_its_values_under_their_public_names():
    config = load_stored_config(FIRST_RELEASE_CONFIG, "run.json")
    assert config.learning_rate == FIRST_RELEASE_CONFIG["rate"]
    assert config.to_dict().items() >= FIRST_RELEASE_CONFIG.items()


def test_exactly_the_settings_of_the_first_release_are_required():
    required_names = {field.encode_name for field in msgspec.structs.fields(TrainingConfig) if field.required}
    assert required_names == FIRST_RELEASE_CONFIG.keys()


def test_unknown_stored_setting_is_rejected():
    with pytest.raises(InputError, match=r"run\.json.*'dropout'.*upgrade"):
        load_stored_config(FIRST_RELEASE_CONFIG | {"dropout": 0.5}, "run.json")


def test_missing_required_setting_is_rejected():
    stored = {name: value for name, value in FIRST_RELEASE_CONFIG.items() if name != "rate"}
    with pytest.raises(InputError, match=r"run\.json.*`rate`"):
        load_stored_config(stored, "run.json")
