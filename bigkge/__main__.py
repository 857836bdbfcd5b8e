"""Knowledge-graph embeddings: TransH, ComplEx and related models, trained over sharded tables."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from typing import Any
lazy from importlib.metadata import version

from bigkge.cli.runner import CommandParser, run_main

COMMANDS = {
    "prepare": "convert triple files into a dataset",
    "train": "train, export and evaluate a model",
    "evaluate": "measure link prediction on held-out triples",
    "export": "write a model as zarr, Parquet or TSV",
    "predict": "list the best candidates for a missing head, relation or tail",
    "score": "score a file of triples",
    "discover": "list the most probable facts that the graph lacks",
    "classify": "fit thresholds that classify triples as true or false",
    "extend": "add entities, relations and triples to a trained model",
    "extract": "rank the facts that a text states",
    "tune": "search for the best hyperparameters",
}


class _PrintVersion(argparse.Action):
    """Unlike argparse's own action, this reads the package's metadata only if the flag is given."""

    def __call__(self, parser: argparse.ArgumentParser, *_arguments: Any, **_keywords: Any) -> None:
        print(f"bigkge {version('bigkge')}")
        parser.exit()


def dispatch_command(arguments: Sequence[str]) -> None:
    """Run the command that the first argument names, with the remaining arguments."""
    parser = CommandParser("", __doc__)
    parser.formatter_class = argparse.RawTextHelpFormatter
    command_help = "\n".join(f"{name:10}{description}" for name, description in COMMANDS.items())
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=command_help)
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version and exit")
    args = parser.parse_args(arguments[:1])
    import_module(f"bigkge.{args.command}").main(arguments[1:])


def main() -> None:
    run_main(dispatch_command)


if __name__ == "__main__":
    main()
