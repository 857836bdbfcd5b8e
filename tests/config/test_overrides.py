from itertools import product

import pytest

from bigkge import train
from bigkge.cli.arguments import get_config_flags
from bigkge.config.overrides import load_presets, merge_overrides
from bigkge.errors import InputError
from bigkge.training.defaults import resolve_config
from tests.support.configs import SETTINGS_BY_LOSS, format_flags

PAPER_VARIANTS = [f"{model}-{sampling}" for model, sampling in product(("transh", "transe"), ("bern", "unif"))]
PAPER_PRESETS = [
    *(f"paper-{graph}-{variant}" for graph, variant in product(("fb15k", "wn18", "wn11", "fb13"), PAPER_VARIANTS)),
    *(f"paper-fb15k-{variant}-classify" for variant in PAPER_VARIANTS),
    "paper-fb5m-transh",
    "paper-fb5m-transe",
]


def parse_overrides(*flags):
    arguments = train.build_parser().parse_args(["--out", "run", *map(str, flags)])
    return merge_overrides(arguments.preset, arguments.config, get_config_flags(arguments))


def test_flags_override_the_config_file_which_overrides_the_preset(tmp_path):
    preset = "paper-fb15k-transh-unif"
    config_path = tmp_path / "config.toml"
    config_path.write_text("dim = 11\nrate = 2\nseed = 5\nunit_entities = true\n", encoding="utf-8-sig")
    flags = ["--dim", 12, "--seed", 0, "--no-unit-entities"]
    overrides = parse_overrides("--preset", preset, "--config", config_path, *flags)
    assert overrides == load_presets()[preset] | {"dim": 12, "rate": 2.0, "seed": 0, "unit_entities": False}


@pytest.mark.parametrize("settings", [{}, *SETTINGS_BY_LOSS.values()])
def test_flags_set_only_their_own_settings(settings):
    assert parse_overrides(*format_flags(settings)) == settings


@pytest.mark.parametrize("preset", load_presets())
def test_preset_resolves_to_a_valid_config_with_its_values(preset):
    config = resolve_config(parse_overrides("--preset", preset), 15_000, 500_000)
    assert config.to_dict().items() >= load_presets()[preset].items()


@pytest.mark.parametrize("preset", PAPER_PRESETS)
def test_paper_preset_matches_its_name(preset):
    config = resolve_config(parse_overrides("--preset", preset), 15_000, 500_000)
    assert config.loss == "margin"
    assert preset.split("-")[2:4] in ([config.model], [config.model, config.sampling])


@pytest.mark.parametrize(
    ("contents", "expected_cause"),
    [
        (b"dimm = 3", "unknown setting 'dimm'"),
        (b"dim = 2.5", "dim = 2.5"),
        (b"dim = true", "dim = True"),
        (b"rate = nan", "rate = nan"),
        (b"loss = 'hinge'", "loss = 'hinge'"),
        (b"dim: 3", "not TOML"),
        (b"\xff\xfe", "not TOML"),
    ],
)
def test_invalid_config_file_is_rejected_with_its_cause(tmp_path, contents, expected_cause):
    (tmp_path / "config.toml").write_bytes(contents)
    with pytest.raises(InputError, match=f"config.toml.*{expected_cause}"):
        parse_overrides("--config", tmp_path / "config.toml")
