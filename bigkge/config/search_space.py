"""Grids of hyperparameters, and the order in which `tune` visits their points."""

import random
from collections.abc import Iterator
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from bigkge.config.overrides import read_toml, validate_overrides
from bigkge.config.training_config import ConfigOverrides
from bigkge.errors import InputError
from bigkge.utils.locations import validate_location

Grid = dict[str, list[Any]]  # the values to try for each setting
METRICS = ("mrr", "mr", "hits@1", "hits@3", "hits@10", "accuracy")
MAX_GRID_POINTS = 10**6


def read_grid(name: str, base: ConfigOverrides, flags: ConfigOverrides) -> Grid:
    """Read the built-in grid or the TOML file `name`. It overrides `base`, and each of `flags` fixes its setting."""
    builtin_grids = read_toml(Path(__file__).with_name("grids.toml"))
    if name in builtin_grids:
        entries = builtin_grids[name]
    else:
        location = validate_location(name, "--grid")
        name = str(location)  # without a URL's credentials
        if not location.is_file():
            raise InputError(f"{name!r} is neither a file nor a grid; the grids are {', '.join(builtin_grids)}")
        entries = read_toml(location)

    grid = {}
    for setting, entry in (base | entries | validate_overrides(flags, "the command line")).items():
        values = entry if isinstance(entry, list) else [entry]
        if not values:
            raise InputError(f"{name}: {setting} has no values to try")
        validated_values = [validate_overrides({setting: value}, name)[setting] for value in values]
        grid[setting] = list(dict.fromkeys(validated_values))

    point_count = prod(map(len, grid.values()))
    if point_count > MAX_GRID_POINTS:
        raise InputError(f"{name} has {point_count:,} points, and a grid may have {MAX_GRID_POINTS:,}")
    return grid


def iterate_grid(grid: Grid, count: int | None) -> Iterator[ConfigOverrides]:
    """Yield `count` points, or all, in a fixed random order, so that a longer search extends a shorter one."""
    names = sorted(grid)
    points = list(product(*(grid[name] for name in names)))
    random.Random(0).shuffle(points)
    return (dict(zip(names, values, strict=True)) for values in points[:count])
