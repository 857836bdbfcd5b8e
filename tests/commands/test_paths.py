import importlib
import shutil
from pathlib import Path

import pytest

import bigkge
from bigkge.errors import InputError
from bigkge.storage.output_paths import TUNE_HISTORY_FILE
from tests.support.runs import read_directory_bytes, train_run

COMMAND_LINES = {
    "score": "score run in.tsv",
    "predict": "predict run --head Oslo --relation speaks",
    "extract": "extract run --text-scores scores.tsv",
    "export": "export run",
    "prepare": "prepare in.tsv",
    "train": "train --data in.tsv",
    "tune": "tune --data example",
    "extend": "extend run --data in.tsv",
}
URL = "abfs://container/m.zarr"  # no argument accepts this scheme


@pytest.fixture(scope="module")
def read_only_run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("paths") / "run")


@pytest.fixture(autouse=True)
def create_working_directory(read_only_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(read_only_run.path, "run")
    Path("in.tsv").write_text("Oslo\tspeaks\tFrench\n")
    Path("scores.tsv").write_text("Oslo\tspeaks\tFrench\t0.5\n")


def run_command_line(command_line):
    command, *arguments = command_line.split()
    importlib.import_module(f"bigkge.{command}").main(arguments)


@pytest.mark.parametrize("command", COMMAND_LINES)
def test_output_among_managed_files_is_rejected(tmp_path, command):
    shutil.copytree("run", "other")
    shutil.copytree("run/dataset", "data")
    shutil.copytree("run/embeddings.zarr", "m.zarr")
    Path("other/tensorboard").rename("curves")
    Path("other/tensorboard").symlink_to("../curves")
    Path("link.json").symlink_to("run/run.json")
    Path("linked").symlink_to("run/checkpoints")
    Path("search").mkdir()
    Path("search", TUNE_HISTORY_FILE).write_text("{}")
    output_paths = ["run/run.json", "other/status.json", "run/dataset/test.parquet", "run/tensorboard/vectors.tsv"]
    output_paths += ["link.json", f"search/{TUNE_HISTORY_FILE}", "run/stop", "run/lease.7", "search/best.toml"]
    if command == "export":  # it rejects these suffixes first
        output_paths = ["run/stop", "run/checkpoints/000000000000001.zarr"]
    for directory in ("run/embeddings.zarr", "run/dataset/train", "other/tensorboard", "linked", "data", "m.zarr"):
        output_paths.append(f"{directory}/new/out{'.tsv' if command in ('score', 'predict') else ''}")

    original_files = read_directory_bytes(tmp_path)
    for output_path in output_paths:
        with pytest.raises(InputError, match="would change the files of"):
            run_command_line(f"{COMMAND_LINES[command]} --out {output_path}")
    assert read_directory_bytes(tmp_path) == original_files


@pytest.mark.parametrize(
    ("command", "output_path"),
    [
        ("score", "run/scores.tsv"),
        ("score", "run/dataset/../scores.tsv"),
        ("predict", "run/results/run.json"),
        ("predict", "status.json"),
        ("extract", "run/facts"),
        ("export", "run/copy.zarr"),
        ("export", "model-0.01"),
        ("prepare", "run/other-dataset"),
    ],
)
def test_output_beside_managed_files_is_written(command, output_path):
    run_command_line(f"{COMMAND_LINES[command]} --out {output_path}")
    assert Path(output_path).exists()


def test_prepare_restores_the_dataset_of_a_run():
    shutil.rmtree("run/dataset")
    run_command_line("prepare example --out run/dataset")
    assert len(bigkge.load("run").predict("Oslo", "speaks")) == 10


@pytest.mark.parametrize("name", ["x.pq", "x.CSV", "x.npy", "x.tsv.gz", "x.zarr.zip", "x.pt"])
def test_export_rejects_the_suffix_of_another_format(name):
    with pytest.raises(InputError, match=r"end the name in \.zarr"):
        run_command_line(f"export run --out {name}")
    assert not Path(name).exists()


@pytest.mark.parametrize(
    "command_line",
    [
        *(f"{command_line} --out {URL}" for command_line in COMMAND_LINES.values()),
        *(f"{command} {URL}" for command in ("evaluate", "classify", "predict", "export", "prepare", "score run")),
        *(f"train --out new {flag} {URL}" for flag in ("--data", "--config", "--exclude-pairs")),
        *(f"extract run {flag} {URL}" for flag in ("--mentions", "--text-scores", "--pairs", "--labels", "--data")),
        f"predict run --queries {URL}",
        f"extend run --base-data {URL}",
        f"tune --data example --out new --grid {URL}",
    ],
)
def test_command_rejects_an_unsupported_url(tmp_path, command_line):
    with pytest.raises(InputError, match="is a URL"):
        run_command_line(command_line)
    assert {path.name for path in tmp_path.iterdir()} == {"run", "in.tsv", "scores.tsv"}


@pytest.mark.parametrize(
    "command_line",
    [
        *(f"{COMMAND_LINES[command]} --out" for command in ("train", "tune", "extend")),
        "classify",
    ],
)
def test_run_in_a_bucket_is_rejected(s3_bucket, command_line):
    with pytest.raises(InputError, match=f"{s3_bucket.url}/run is a URL.*stay on a file system"):
        run_command_line(f"{command_line} s3://key:secret@{s3_bucket.name}/run")
    assert s3_bucket.request_count == 0


@pytest.mark.parametrize("url", [URL, Path(URL), Path("results") / URL, "custom+scheme://bucket/m"])
def test_python_call_rejects_an_unsupported_url(tmp_path, url):
    calls = [
        lambda: bigkge.load(url),
        lambda: bigkge.load("run", url),
        lambda: bigkge.load("run").score(url),
        lambda: bigkge.fit(url, "new"),
        lambda: bigkge.fit("example", url),
        lambda: bigkge.fit("example", config=url),
        lambda: bigkge.fit("example", exclude_pairs=url),
    ]
    for call in calls:
        with pytest.raises(InputError, match="is a URL"):
            call()
    assert {path.name for path in tmp_path.iterdir()} == {"run", "in.tsv", "scores.tsv"}
