"""How the commands parse their arguments and report invalid ones."""

import re
import sys
from importlib import import_module

import pytest
import torch
from torch.distributed.run import get_args_parser

from bigkge import __main__, evaluate, export, train
from bigkge.cli.runner import run_main
from tests.support.processes import run_command
from tools.jobs import REPOSITORY_ROOT


@pytest.mark.parametrize("module", [train, evaluate, export])
def test_torchrun_passes_every_flag_through(module):
    flags = [flag for action in module.build_parser()._actions for flag in action.option_strings]
    assert len(flags) > 2
    for flag in flags:
        torchrun_args = get_args_parser().parse_args(["-m", module.__name__, flag, "1"])
        assert torchrun_args.training_script_args == [flag, "1"]


def test_version_is_the_latest_in_the_changelog(capsys):
    with pytest.raises(SystemExit, match="0"):
        __main__.dispatch_command(["--version"])
    latest_version = re.findall(r"^## (.*)", (REPOSITORY_ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0]
    assert capsys.readouterr().out == f"bigkge {latest_version}\n"


@pytest.mark.parametrize("command_name", __main__.COMMANDS)
def test_help_describes_every_argument(command_name):
    parser = import_module(f"bigkge.{command_name}").build_parser()
    assert parser.format_help().startswith(f"usage: bigkge {command_name}")
    assert [action.dest for action in parser._actions if not action.help] == []


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("", "COMMAND"),
        ("fit", "'fit'"),
        ("train", "--out"),
        ("train --out run --epoch 3", "--epoch"),
        ("train --out run --dim 0", "dim = 0"),
        ("train --out run --dim ten", "--dim"),
        ("train --out run --rate nan", "rate = nan"),
        ("train --out run --threads 0", "--threads"),
        ("train --out run --checkpoint-seconds nan", "--checkpoint-seconds: 'nan'"),
        ("train --out run --checkpoint-seconds ten", "--checkpoint-seconds: 'ten'"),
        ("train --out run --model absent", "--model"),
        ("train --out run --preset paper", "unknown preset 'paper'"),
        ("train --out run --config absent.toml", "absent.toml"),
        ("train --out run --data absent", "absent"),
        ("train --out notes", "notes"),
        ("evaluate absent", "absent does not exist"),
        ("evaluate notes", "notes is not a bigkge run"),
        ("evaluate notes --limit -1", "--limit"),
        ("export absent --out new.zarr", "absent does not exist"),
        ("export notes --out notes", "notes is not a bigkge run or export"),
    ],
)
def test_usage_error_prints_one_message_and_exits_with_2(tmp_path, monkeypatch, capsys, command_line, expected_text):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/keep.txt").write_text("user data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["bigkge", *command_line.split()])
    with pytest.raises(SystemExit) as exit_info:
        __main__.main()

    output = capsys.readouterr()
    (message,) = [line for line in output.err.splitlines() if not line.startswith("No --data")]
    assert exit_info.value.code == 2
    assert output.out == ""
    assert message.startswith("bigkge: ")
    assert expected_text in message
    assert [path.name for path in (tmp_path / "notes").iterdir()] == ["keep.txt"]


def test_gpu_out_of_memory_prints_one_message(capsys):
    def main(arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(SystemExit, match="2"):
        run_main(main)
    assert capsys.readouterr().err.startswith("bigkge: the GPU is out of memory")


def test_usage_error_is_printed_once_under_torchrun(tmp_path):
    result = run_command("train", "--out", tmp_path, "--dim", 0, world_size=3, expected_status=1)
    assert result.stderr.count("bigkge: the command line: dim = 0") == 1
