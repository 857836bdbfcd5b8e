"""Run the examples of the README and the manual as written. Blocks marked `console` need a cluster or large data."""

import gzip
import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import bigkge
from bigkge.__main__ import dispatch_command
from bigkge.config.overrides import read_toml
from bigkge.graph.dataset import Dataset
from bigkge.readers.example import generate_example_splits
from tests.support.graphs import generate_grid_triples, split_triples, write_source
from tests.support.model_registration import install_entry_points, isolate_registry
from tests.support.processes import TIMEOUT_SECONDS

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])}
SKIPPED_COMMANDS = ("pip install", "pytest", "tensorboard")  # CI's own steps, and a server


def find_code_blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def write_titled_files(page):
    """Write each code block that has a title to the path that the title gives."""
    for title, code in re.findall(
        r'^```\w+ title="(.*?)"\n(.*?)^```', PAGES[page].read_text(), re.DOTALL | re.MULTILINE
    ):
        Path(title).parent.mkdir(exist_ok=True)
        Path(title).write_text(code)


def run_examples(page):
    """Run a page's code blocks in order, and return the variables that its Python blocks define."""
    variables = {}
    for language, code in find_code_blocks(page):
        if language == "python":
            exec(code, variables)
            continue
        for command in re.split(r"\n| && ", code.strip()):
            if command.startswith("bigkge "):
                dispatch_command(shlex.split(command, comments=True)[1:])
            elif not command.startswith(SKIPPED_COMMANDS):
                subprocess.run(command, shell=True, check=True, timeout=TIMEOUT_SECONDS)
    return variables


def read_tsv_rows(path):
    header, *rows = (line.split("\t") for line in Path(path).read_text().splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a directory that contains the reader's own `my-graph`."""
    write_source(tmp_path / "my-graph", **split_triples(generate_grid_triples(12), 30))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")


def test_every_page_with_examples_has_a_test():
    for page in filter(find_code_blocks, PAGES):
        assert f"test_{Path(page).stem.lower()}_page" in globals()


def test_readme_page(working_directory, capsys):
    run_examples("README.md")
    splits = generate_example_splits()
    answers = re.findall(r"^\s*(\S.*?)\s+in_continent\s+Asia\b", capsys.readouterr().out, re.MULTILINE)
    assert len(answers) == 5
    assert {(head, "in_continent", "Asia") for head in answers} <= {*splits["valid"], *splits["test"]}
    assert len(read_tsv_rows("my-facts.tsv")) == 100
    single_process_model = bigkge.load("runs/mine")
    sharded_model = bigkge.load("runs/sharded")
    assert len(sharded_model.entities) == 144
    assert sharded_model.entities == single_process_model.entities
    assert sharded_model.recipe == single_process_model.recipe


def test_data_page(working_directory):
    variables = run_examples("data.md")
    assert "Oslo" in variables["names"].to_pylist()
    assert len(variables["head"]) == variables["dataset"].count_triples("train")
    edges = Dataset(Path("edges.data"))
    triple_count = Dataset(Path("my-graph.data")).count_triples("train")
    assert sum(map(edges.count_triples, ("train", "valid", "test"))) == triple_count
    assert edges.count_triples("test") == pytest.approx(0.05 * triple_count, abs=2)


def test_discovery_page(working_directory):
    """In this small Hetionet, a compound treats some of the diseases in its own class, and resembles its compounds."""
    generator = np.random.default_rng(0)
    compounds = [f"Compound::DB{index:05}" for index in range(120)]
    diseases = [f"Disease::DOID:{2841 + index}" for index in range(40)]
    triples = [
        (head, relation, tail)
        for relation, tails in (("CtD", diseases), ("CrC", compounds))
        for head_index, head in enumerate(compounds)
        for tail in tails[head_index % 4 :: 4]
        if head != tail and generator.random() < 0.5
    ]
    Path("hetionet.tsv.gz").write_bytes(gzip.compress("\n".join(map("\t".join, triples)).encode()))
    variables = run_examples("discovery.md")
    asthma_compounds = compounds[::4]
    assert {row["head"] for row in read_tsv_rows("asthma.tsv")[:5]} < set(asthma_compounds)
    assert len(variables["neighbors"]) == 5
    assert {name for name, _ in variables["neighbors"]} < set(asthma_compounds)
    assert [row["relation"] for row in read_tsv_rows("treatments.tsv")] == ["CtD"] * 100
    test_count = Dataset(Path("hetionet.data")).count_triples("test")
    assert sum(count for _, count in variables["expected_counts"]) == pytest.approx(test_count, rel=0.2)


def test_evaluation_page(working_directory, capsys):
    run_examples("evaluation.md")
    output_lines = capsys.readouterr().out.splitlines()
    (report,) = (json.loads(line) for line in output_lines if line.startswith("{"))
    assert report["split"] == "valid"
    assert report["filtered"]["mrr"] > 0.5
    # `train`, `evaluate run` and `evaluate model.zarr` rank the same model.
    filtered_rows = [line.split() for line in output_lines if re.match(r"\s*filtered\s+\d", line)]
    assert filtered_rows[:3] == [filtered_rows[0]] * 3


def test_extending_page(working_directory):
    run_examples("extending.md")
    base_model = bigkge.load("run")
    extended_model = bigkge.load("larger")
    assert extended_model.entities.to_pylist() == [*base_model.entities.to_pylist(), "Atlantis"]
    assert extended_model.score("Atlantis", "speaks", "Greek") > extended_model.score("Atlantis", "speaks", "Korean")


def test_extraction_page(working_directory):
    run_examples("extraction.md")
    true_fact, false_fact = sorted(read_tsv_rows("facts/facts.tsv"), key=lambda row: row["relation"])
    assert (true_fact["text_rank"], false_fact["text_rank"]) == ("2", "1")
    assert (true_fact["graph_rank"], false_fact["graph_rank"]) == ("1", "2")


def test_models_page(working_directory, monkeypatch, capsys):
    write_titled_files("models.md")
    package_directory = Path("affine-model").resolve()
    project = tomllib.loads((package_directory / "pyproject.toml").read_text())["project"]
    install_entry_points(monkeypatch, package_directory, project["entry-points"])
    with isolate_registry():
        variables = run_examples("models.md")
        assert "Norway" in capsys.readouterr().out
        for model in (bigkge.load("affine"), variables["model"]):
            assert model.score("Oslo", "capital_of", "Norway") > model.score("Oslo", "capital_of", "Peru")
    assert bigkge.load("affine").recipe["model"] == "affine"

    model = bigkge.load("rescal")
    assert model.recipe["model"] == "rescal"
    assert model.score("Oslo", "capital_of", "Norway") > model.score("Oslo", "capital_of", "Peru")


def test_training_page(working_directory):
    run_examples("training.md")
    assert bigkge.load("runs/paper").recipe["loss"] == "margin"
    selection = json.loads(Path("runs/auto/model-selection.json").read_text())
    assert bigkge.load("runs/auto").recipe["model"] == selection["selected_model"]
    assert bigkge.load("runs/custom").recipe.items() >= {"model": "transe", "dim": 128, "unit_entities": True}.items()


def test_tuning_page(working_directory):
    run_examples("tuning.md")
    best_settings = read_toml(Path("search/best.toml"))
    assert best_settings["rate"] in (0.03, 0.1)
    assert bigkge.load("search/best").recipe == best_settings


def test_using_page(working_directory):
    variables = run_examples("using.md")
    model = variables["model"]
    embedding = model.embedding("Oslo")
    assert "Northern Europe" in variables["answers"]["tail"].to_pylist()
    assert variables["score"] == pytest.approx(model.score("N'Djamena", "speaks", "French"), rel=1e-4)
    assert variables["oslo"].tolist() == variables["vectors"][0].tolist() == embedding.tolist()

    projector_names = [row["entity"] for row in read_tsv_rows("run/tensorboard/entities.tsv")]
    projector_vectors = np.loadtxt("run/tensorboard/vectors.tsv")
    assert projector_vectors[projector_names.index("Oslo")] == pytest.approx(embedding, rel=1e-5)

    true_row, false_row, unknown_row = read_tsv_rows("scores.tsv")
    assert float(true_row["score"]) > float(false_row["score"])
    assert (unknown_row["score"], unknown_row["status"]) == ("", "unknown")


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
