"""The flags that the commands which query a trained model share."""

import argparse

from bigkge.config.candidates import OBSERVED_CANDIDATES


def add_candidates_flag(parser: argparse.ArgumentParser) -> None:
    # The value stays text, since `./observed` is a file.
    parser.add_argument(
        "--candidates",
        metavar=f"{OBSERVED_CANDIDATES}|FILE",
        help="allow only the entities that training has on that side of the relation, or those in a file with a name "
        "on each line (default: all entities)",
    )


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="cpu",
        help="device to compute on (default: cpu, which starts faster); auto uses a GPU if there is one",
    )
