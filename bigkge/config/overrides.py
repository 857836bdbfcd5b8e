"""The settings that the user gives explicitly: by preset, config file, flag or keyword."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from bigkge.config.model_names import BUILTIN_MODEL_NAMES, list_model_choices
from bigkge.config.training_config import ConfigOverrides, TrainingConfig
from bigkge.errors import InputError
from bigkge.utils.locations import Location


def validate_overrides(overrides: Mapping[str, Any], origin: str) -> ConfigOverrides:
    """Convert each value to its field's type. Raise InputError, naming `origin`, for an unknown name or a bad value."""
    field_types = {field.encode_name: field.type for field in msgspec.structs.fields(TrainingConfig)}
    validated = {}
    for name, value in overrides.items():
        if name not in field_types:
            raise InputError(f"{origin}: unknown setting {name!r}; the settings are {', '.join(field_types)}")
        try:
            validated[name] = msgspec.convert(value, field_types[name])
        except (msgspec.ValidationError, UnicodeError) as error:
            raise InputError(f"{origin}: {name} = {value!r}: {error}") from None
        if name == "model" and value not in BUILTIN_MODEL_NAMES and value not in list_model_choices():
            raise InputError(f"{origin}: unknown model {value!r}; the models are {', '.join(list_model_choices())}")
    return validated


def read_toml(path: Location) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None


def load_presets() -> dict[str, ConfigOverrides]:
    return read_toml(Path(__file__).with_name("presets.toml"))


def merge_overrides(preset: str | None, config_path: Location | None, flags: Mapping[str, Any]) -> ConfigOverrides:
    """Combine the three sources. Flags override the config file, which overrides the preset."""
    overrides: ConfigOverrides = {}
    if preset is not None:
        presets = load_presets()
        if preset not in presets:
            raise InputError(f"unknown preset {preset!r}; the presets are {', '.join(presets)}")
        overrides |= validate_overrides(presets[preset], preset)
    if config_path is not None:
        overrides |= validate_overrides(read_toml(config_path), str(config_path))
    return overrides | validate_overrides(flags, "the command line")
