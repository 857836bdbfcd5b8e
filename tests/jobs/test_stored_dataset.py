"""A run keeps its dataset: its split, the way its source was read, and its triples after the source changes."""

import os
import shlex
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
import xxhash

import bigkge
from bigkge import extend, train, tune
from bigkge.config.read_options import ReadOptions
from bigkge.errors import CorruptDataError, InputError
from bigkge.graph.dataset import Dataset
from bigkge.graph.manifest import write_manifest
from bigkge.graph.preparation import prepare
from bigkge.graph.preprocessing.dataset_writer import DatasetWriter, Vocabularies
from bigkge.readers.batch import ReadReport
from bigkge.utils.arrays import combine_chunks
from tests.support.configs import format_flags
from tests.support.runs import DEFAULT_SETTINGS, flip_bit, read_directory_bytes, train_and_stop, train_run

SETTING_FLAGS = [*format_flags(DEFAULT_SETTINGS), "--threads", "1"]
LINES = [f"e{index}\tr{step}\te{(index + step) % 30}\n" for index in range(30) for step in (1, 2, 28, 29)]


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "graph.tsv"
    path.write_text("".join(LINES))
    return path


def write_version_one_dataset(source, directory, holdout, holdout_seed):
    """Write the dataset of the first release: positional columns, no stripping, and a split of single triples."""
    options = ReadOptions(columns="head,relation,tail", header=False, strip=False, holdout_seed=holdout_seed)
    unsplit = prepare(source, source.with_name("unsplit"), options)
    triples = unsplit.read_training_triples()
    split_size = round(holdout * len(triples))
    train_triples, held_out_triples = np.split(triples, [len(triples) - 2 * split_size])
    entity_names = combine_chunks(unsplit.entity_table(0, unsplit.entity_count)["name"])
    relation_names = combine_chunks(unsplit.relation_table["name"])
    vocabularies = Vocabularies([0, unsplit.entity_count], lambda partition: entity_names, relation_names)

    file_identity = (source.name, str(source.resolve()), source.stat().st_size, source.stat().st_mtime_ns)
    option_values = (None, None, "utf-8", False, holdout, holdout_seed, None)
    stamp = xxhash.xxh3_128_hexdigest(ascii(([[file_identity]], option_values)).encode())
    directory.mkdir(parents=True)
    with ExitStack() as exit_stack, patch("bigkge.graph.manifest.DATASET_FORMAT_VERSION", 1):
        writer = DatasetWriter(directory, exit_stack, ReadReport(), options)
        writer.add_training_triples(0, train_triples)
        if holdout:
            writer.add_held_out_split("valid", held_out_triples[0::2], None)
            writer.add_held_out_split("test", held_out_triples[1::2], None)
        write_manifest(writer.write_files(vocabularies, unsplit.window_size, stamp), directory)


@pytest.mark.parametrize("holdout", [0.0, 0.1])
@pytest.mark.parametrize("first_line", ["", "e1 \tr1\t e5\n", "source\ttarget\ttype\n"])
def test_version_one_dataset_is_kept_under_the_same_command(source, tmp_path, first_line, holdout):
    source.write_text(first_line + "".join(LINES))
    directory = tmp_path / "dataset"
    write_version_one_dataset(source, directory, holdout, holdout_seed=3)
    dataset_files = read_directory_bytes(directory)
    options = ReadOptions(holdout=holdout, holdout_seed=3)
    prepare(source, directory, options, progress=pytest.fail)
    os.utime(source, (1, 1))
    prepare(source, directory, options)

    for other_options in (ReadOptions(holdout=0.2, holdout_seed=3), ReadOptions(holdout=holdout)):
        with pytest.raises(InputError, match="different source"):
            prepare(source, directory, other_options)
    source.write_text(first_line + "".join(LINES[1:]) + "e0\tr1\te7\n")
    with pytest.raises(InputError, match="different source"):
        prepare(source, directory, options)
    assert read_directory_bytes(directory) == dataset_files


def test_version_one_run_resumes_with_its_split(source, tmp_path):
    write_version_one_dataset(source, tmp_path / "dataset", holdout=0.1, holdout_seed=0)
    run = train_and_stop(tmp_path / "run", 3, source=tmp_path / "dataset")
    (tmp_path / "dataset").rename(run.dataset_path)
    options = ReadOptions(holdout=0.1)
    assert prepare(source, tmp_path / "new", options).fingerprint != Dataset(run.dataset_path).fingerprint
    train_and_stop(run.path, 3, source=source, read_options=options)
    os.utime(source, (1, 1))
    assert train_run(run.path, source=source, read_options=options).read_state() == "finished"


@pytest.mark.parametrize("new_text", ["".join(LINES[5:]), "a\tr\tb\nb\n"])
def test_advice_for_a_changed_source_continues_the_run(source, tmp_path, new_text):
    run = train_and_stop(tmp_path / "my run", 3, source=source, read_options=ReadOptions(holdout=0.1))
    source.write_text(new_text)
    with pytest.raises(InputError, match="and omit --holdout") as error:
        train.main(["--data", str(source), "--out", str(run.path), "--holdout", "0.1", *SETTING_FLAGS])
    assert "delete" not in str(error.value)
    advised_flags = shlex.split(str(error.value).split("stored triples, give ")[1])[:2]
    train.main([*advised_flags, "--out", str(run.path), *SETTING_FLAGS])
    assert run.read_state() == "finished"


def test_rejected_source_does_not_block_the_original_one(source, tmp_path):
    run = train_and_stop(tmp_path / "run", 3, source=prepare(source, tmp_path / "dataset").path)
    with pytest.raises(InputError, match="give its original --data"):
        train_run(run.path, source="example")
    assert train_run(run.path, source=source).read_state() == "finished"


def test_advice_for_a_corrupt_dataset_and_run_metadata_continues_the_run(source, tmp_path):
    run = train_and_stop(tmp_path / "run", 3, source=source)
    flip_bit(run.dataset_path / "entities.parquet")
    with pytest.raises(CorruptDataError, match="rename the dataset's directory"):
        train_run(run.path, source=source)
    run.dataset_path.rename(run.path / "corrupt")
    train_and_stop(run.path, 3, source=source)

    (run.path / "run.json").write_text("{")
    with pytest.raises(CorruptDataError, match="delete this file"):
        train_run(run.path, source=source)
    (run.path / "run.json").unlink()
    assert train_run(run.path, source=source).read_state() == "finished"


def test_extend_resumes_after_its_source_is_touched(source, tmp_path):
    run = train_run(tmp_path / "run", source=source)
    added_path = tmp_path / "added.tsv"
    added_path.write_text("e1\tr1\tnew\n")
    arguments = [str(run.path), "--data", str(added_path), "--out", str(tmp_path / "extended"), "--epochs", "2"]
    extend.main(arguments)
    os.utime(added_path, (1, 1))
    extend.main(arguments)
    added_path.write_text("e2\tr1\tnew\n")
    with pytest.raises(InputError, match="different command"):
        extend.main(arguments)


def test_every_job_reports_dropped_rows_and_notes_once(tmp_path, capsys):
    source = tmp_path / "source"
    source.mkdir()
    (source / "train.tsv").write_text("".join(LINES + LINES[:2]))
    (source / "README.md").write_text("A ring.\n")
    (tmp_path / "grid.toml").write_text("rate = [0.01, 0.02]")
    flags = ["--data", str(source), "--holdout", "0.1"]
    grid_flags = ["--grid", str(tmp_path / "grid.toml")]
    jobs = [
        lambda: train.main([*flags, "--out", str(tmp_path / "run"), *SETTING_FLAGS]),
        lambda: extend.main([str(tmp_path / "run"), *flags, "--out", str(tmp_path / "extended"), "--epochs", "1"]),
        lambda: tune.main([*flags, *grid_flags, "--out", str(tmp_path / "search"), *SETTING_FLAGS]),
        lambda: bigkge.fit(source, threads=1, **DEFAULT_SETTINGS),
    ]
    for run_job in jobs:
        run_job()
        stderr = capsys.readouterr().err
        assert stderr.count("Dropped 2 repeated training triples") == 1
        assert stderr.count("Note: not read: ") == 1
