import json
import shutil
import tomllib
from unittest.mock import Mock

import pytest

import bigkge
from bigkge import evaluate, tune
from bigkge.config.search_space import iterate_grid, read_grid
from bigkge.errors import InputError, JobInterrupted
from bigkge.evaluation.link_prediction import evaluate_link_prediction
from bigkge.models.registry import MODELS
from bigkge.storage.run_directory import RunDirectory
from tests.support.configs import MARGIN_SETTINGS, format_flags
from tests.support.graphs import generate_grid_triples, write_source
from tests.support.runs import call_after_interval

HISTORY_PATH = "search/bigkge-trials.json"
BEST_CONFIG_PATH = "search/best.toml"
BEST_RUN_PATH = "search/best"


def run_search(tmp_path, grid_text, *flags, source="example"):
    """Run `bigkge tune` on the grid, with the other settings from MARGIN_SETTINGS. Return the recorded trials."""
    grid_path = tmp_path / "grid.toml"
    grid_path.write_text(grid_text)
    fixed_settings = {name: value for name, value in MARGIN_SETTINGS.items() if name not in tomllib.loads(grid_text)}
    arguments = ["--data", source, "--out", tmp_path / "search", "--grid", grid_path, "--threads", 1, "--epochs", 10]
    arguments += [*flags, *format_flags(fixed_settings)]
    tune.main([str(argument) for argument in arguments])
    return json.loads((tmp_path / HISTORY_PATH).read_text())["trials"]


def read_best_learning_rate(tmp_path):
    return tomllib.loads((tmp_path / BEST_CONFIG_PATH).read_text())["rate"]


def test_best_config_has_the_best_validation_metric_and_reproduces_it(tmp_path, capsys):
    trials = run_search(tmp_path, "rate = [1e-7, 0.02, 1e-6]")
    config_path = tmp_path / BEST_CONFIG_PATH
    assert capsys.readouterr().out == config_path.read_text()
    assert read_best_learning_rate(tmp_path) == 0.02
    assert sorted(path.name for path in config_path.parent.iterdir()) == [
        "best",
        "best.toml",
        "bigkge-trials.json",
        "dataset",
    ]

    bigkge.fit("example", tmp_path / "run", config=config_path, threads=1)
    for run_path in (tmp_path / "run", tmp_path / BEST_RUN_PATH):
        capsys.readouterr()
        evaluate.main([str(run_path), "--split", "valid", "--json"])
        assert json.loads(capsys.readouterr().out)["filtered"]["mrr"] == max(
            trial["metrics"]["mrr"] for trial in trials
        )
    assert RunDirectory(tmp_path / BEST_RUN_PATH).read_state() == "finished"


def test_best_run_follows_the_winner_and_is_not_replaced_after_further_training(tmp_path, capsys):
    best_run = RunDirectory(tmp_path / BEST_RUN_PATH)
    for rate in (0.02, 0.01, 0.02):
        run_search(tmp_path, f"rate = [{rate}]")
        assert best_run.open_best_snapshot().config.learning_rate == rate
    capsys.readouterr()
    run_search(tmp_path, "rate = [0.02]")
    assert "Exported" not in capsys.readouterr().err

    bigkge.fit(tmp_path / "search/dataset", best_run.path, config=tmp_path / BEST_CONFIG_PATH, epochs=11, threads=1)
    with pytest.raises(InputError, match="rename it"):
        run_search(tmp_path, "rate = [0.01]")
    best_run.path.rename(tmp_path / "continued")
    run_search(tmp_path, "rate = [0.01]")
    assert best_run.open_best_snapshot().config.learning_rate == 0.01


def test_all_trials_rank_one_sample(tmp_path, monkeypatch):
    def get_sample_size(model, entity_count, core_count):
        return 30 if type(model) is MODELS["transe"] else 50

    evaluation_spy = Mock(wraps=evaluate_link_prediction)
    monkeypatch.setattr("bigkge.jobs.train.evaluate_link_prediction", evaluation_spy)
    for module in ("train", "tune"):
        monkeypatch.setattr(f"bigkge.jobs.{module}.get_final_sample_size", get_sample_size)
    run_search(tmp_path, "model = ['transe', 'unstructured']")
    run_search(tmp_path, "model = ['unstructured']\nrate = 0.02")
    assert [call.args[-1] for call in evaluation_spy.call_args_list] == [30] * 3


@pytest.mark.parametrize(("min_sample_size", "is_reused"), [(10**6, True), (20, False)])
def test_trial_without_a_recorded_sample_is_reused_only_if_it_ranked_the_whole_split(
    tmp_path, monkeypatch, min_sample_size, is_reused
):
    [trial] = run_search(tmp_path, "rate = [0.01]")
    trial["metrics"]["mrr"] = 0.999
    fingerprint = json.loads((tmp_path / HISTORY_PATH).read_text())["fingerprint"]
    (tmp_path / HISTORY_PATH).write_text(json.dumps({"fingerprint": fingerprint, "trials": [trial]}))
    shutil.rmtree(tmp_path / BEST_RUN_PATH)
    monkeypatch.setattr("bigkge.jobs.tune.get_final_sample_size", lambda *arguments: min_sample_size)
    assert (run_search(tmp_path, "rate = [0.01]") == [trial]) == is_reused
    assert RunDirectory(tmp_path / BEST_RUN_PATH).read_state() == "finished"


def test_stopped_search_resumes_its_trial_and_can_be_extended(tmp_path, capsys):
    def stop_trial():
        [trial_directory] = (tmp_path / "search").glob("trial-*")
        (trial_directory / "stop").touch()

    grid_text = "rate = [0.01, 0.02]\nmargin = [1, 2]"
    with call_after_interval(25, stop_trial), pytest.raises(JobInterrupted):
        run_search(tmp_path, grid_text, "--trials", 2)
    capsys.readouterr()
    first_trials = run_search(tmp_path, grid_text, "--trials", 2)
    stderr = capsys.readouterr().err
    assert "Trial 1" not in stderr
    assert "Resuming" in stderr

    all_trials = run_search(tmp_path, grid_text, "--metric", "accuracy")
    points = {(trial["recipe"]["rate"], trial["recipe"]["margin"]) for trial in all_trials}
    assert all_trials[:2] == first_trials
    assert len(points) == len(all_trials) == 4


def test_best_config_is_a_point_of_the_current_grid(tmp_path):
    run_search(tmp_path, "rate = [0.02]")
    run_search(tmp_path, "rate = [1e-7]")
    assert read_best_learning_rate(tmp_path) == 1e-7


def test_diverged_trial_does_not_end_the_search(tmp_path):
    grid_text = "rate = [0.01, 1e6]\nunit_entities = false\ndistance = 'squared_l2'"
    trials = run_search(tmp_path, grid_text, "--metric", "mr")
    assert {trial["settings"]["rate"]: bool(trial["metrics"]) for trial in trials} == {0.01: True, 1e6: False}
    assert read_best_learning_rate(tmp_path) == 0.01


def test_unknown_setting_in_the_trial_history_is_rejected(tmp_path):
    run_search(tmp_path, "rate = [0.01]")
    history = json.loads((tmp_path / HISTORY_PATH).read_text())
    history["trials"][0]["recipe"]["dropout"] = 0.1
    (tmp_path / HISTORY_PATH).write_text(json.dumps(history))
    with pytest.raises(InputError, match=r"does not know \('dropout'\)"):
        run_search(tmp_path, "rate = [0.01]")


@pytest.mark.parametrize(("name", "point_count"), [("paper-transh", 720), ("paper-transe", 96)])
def test_paper_grids_are_complete_and_a_flag_fixes_its_setting(name, point_count):
    assert len(list(iterate_grid(read_grid(name, {}, {}), None))) == point_count
    grid = read_grid(name, base={"batch": 2}, flags={"batch": 1})
    assert {point["batch"] for point in iterate_grid(grid, None)} == {1}


@pytest.mark.parametrize(
    ("grid_text", "message"),
    [("rate = []", "no values"), ("rat = [1]", "unknown setting"), ("dim = [4, 0]", "dim = 0")],
)
def test_invalid_grid_is_rejected(tmp_path, grid_text, message):
    with pytest.raises(InputError, match=message):
        run_search(tmp_path, grid_text)


def test_missing_valid_split_other_data_and_foreign_directory_are_rejected(tmp_path):
    source = write_source(tmp_path / "source", train=generate_grid_triples(8))
    with pytest.raises(InputError, match="--holdout"):
        run_search(tmp_path, "rate = [0.01]", source=source)
    run_search(tmp_path, "rate = [0.01]", "--holdout", 0.05, source=source)
    with pytest.raises(InputError, match="another"):
        run_search(tmp_path, "rate = [0.01]")
    with pytest.raises(InputError, match="not a bigkge search"):
        tune.main(["--data", "example", "--out", str(source)])
