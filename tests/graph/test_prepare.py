import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow as pa
import pytest

from bigkge.config.read_options import ReadOptions
from bigkge.errors import CorruptDataError, InputError
from bigkge.graph.dataset import Dataset, get_lease_directory
from bigkge.graph.manifest import write_manifest
from bigkge.graph.preparation import prepare
from bigkge.graph.source_signature import compute_source_hash, compute_source_signature

PREPARE_COMMAND = [sys.executable, "-m", "bigkge.prepare"]


def run_process(*arguments, **environment):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=120, env=os.environ | environment)


def is_rebuilt(source, output_directory, **options):
    """Call `prepare`, and return whether it parsed the source."""
    statuses = []
    prepare(source, output_directory, ReadOptions(**options), progress=statuses.append)
    return bool(statuses)


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "graph.tsv"
    path.write_text("a\tr\tb\nb\tr\tc\n")
    return path


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def test_summary_escapes_names(source, output_directory):
    source.write_bytes("[red]é\x1b[2J\tr\tb\n".encode() * 2)
    result = run_process(*PREPARE_COMMAND, source, "--out", output_directory, PYTHONIOENCODING="ascii")
    assert result.returncode == 0
    assert result.stderr.strip() == ""
    for text in (r"'[red]\xe9\x1b[2J'", "1 repeated training triples", "1 1-to-1"):
        assert text in result.stdout


def test_invalid_input_is_reported_in_one_line(source, output_directory, tmp_path):
    source.write_text("a\tr\tb\nb\tr\n")
    result = run_process(*PREPARE_COMMAND, source, "--out", output_directory)
    assert result.returncode == 2
    assert result.stdout == ""
    [message] = result.stderr.splitlines()
    assert message.startswith(f"bigkge: {source}, line 2: expected 3 tab-separated fields, found 2: 'b', 'r'")
    assert list(tmp_path.iterdir()) == [source]


def test_prepare_skips_heavy_imports(source, output_directory):
    def list_imported_modules(*arguments):
        report = run_process(*PREPARE_COMMAND, *arguments, PYTHONPROFILEIMPORTTIME="1").stderr
        return {line.split("|")[-1].strip() for line in report.splitlines()}

    help_modules = list_imported_modules("--help")
    assert "argparse" in help_modules
    assert not {"numpy", "pyarrow", "rich"} & help_modules
    prepare_modules = list_imported_modules(source, "--out", output_directory)
    assert "pyarrow" in prepare_modules
    assert not {"torch", "numba", "pandas", "pyoxigraph"} & prepare_modules


def test_concurrent_prepare_is_rejected_and_killed_one_is_cleaned_up(source, output_directory, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with subprocess.Popen([*PREPARE_COMMAND, pipe, "--out", output_directory]) as process, pipe.open("w"):
        try:
            with pytest.raises(InputError, match="another process is preparing"):
                prepare(source, output_directory)
        finally:
            process.kill()
            process.wait()
    assert not output_directory.exists()
    assert list(tmp_path.glob(".out.bigkge-*"))
    assert prepare(source, output_directory).count_triples("train") == 2
    assert set(tmp_path.iterdir()) == {source, pipe, output_directory}


def test_existing_dataset_is_kept_and_must_have_the_same_triples(source, output_directory, tmp_path):
    output_directory.mkdir()
    fingerprint = prepare(source, output_directory).fingerprint
    get_lease_directory(output_directory).mkdir()  # left by a process that is killed just after its commit
    assert not is_rebuilt(source, output_directory)
    assert set(tmp_path.iterdir()) == {source, output_directory}

    source.write_text("b,r,c\na,r,b\n")
    assert is_rebuilt(source, output_directory)
    source.write_text("a\tr\tb\n")
    with pytest.raises(InputError, match=r"different source \(3 entities, not 2"):
        prepare(source, output_directory)
    assert Dataset(output_directory).fingerprint == fingerprint
    assert set(tmp_path.iterdir()) == {source, output_directory}


def test_touched_or_moved_source_is_not_rebuilt(source, output_directory, tmp_path):
    assert is_rebuilt(source, output_directory)
    os.utime(source, (1, 1))
    assert not is_rebuilt(source, output_directory)
    (tmp_path / "moved").mkdir()
    assert not is_rebuilt(source.move_into(tmp_path / "moved"), output_directory)


def test_changed_options_or_window_size_are_not_hidden_by_the_source_hash(source, output_directory):
    prepare(source, output_directory)
    assert is_rebuilt(source, output_directory, strip=True)
    with pytest.raises(InputError, match="triples per window"):
        prepare(source, output_directory, window=1)


def test_dataset_without_source_hash_is_rebuilt_for_comparison(source, output_directory):
    manifest = prepare(source, output_directory).manifest
    manifest.source_hash = None
    write_manifest(manifest, output_directory)
    assert not is_rebuilt(source, output_directory)
    os.utime(source, (1, 1))
    assert is_rebuilt(source, output_directory)


def test_source_hash_covers_contents_splits_and_excluded_pairs(source, tmp_path):
    directory = tmp_path / "splits"
    directory.mkdir()
    shutil.copy(source, directory / "train.tsv")
    shutil.copy(source, directory / "valid.tsv")
    pairs = tmp_path / "pairs.tsv"
    pairs.write_text("a\tb\n")
    options = ReadOptions(exclude_pairs=pairs)

    hashes = [compute_source_hash(directory, ReadOptions()), compute_source_hash(directory, options)]
    pairs.write_text("a\tc\n")
    hashes.append(compute_source_hash(directory, options))
    (directory / "valid.tsv").rename(directory / "test.tsv")
    hashes.append(compute_source_hash(directory, options))
    (directory / "train.tsv").write_text("a\tr\tb\nb\tr\td\n")
    hashes.append(compute_source_hash(directory, options))
    assert len(set(hashes) - {None}) == 5


def test_source_hash_does_not_consume_a_pipe(source, output_directory, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=(source.read_bytes(),), daemon=True).start()
    dataset = prepare(pipe, output_directory)
    assert dataset.count_triples("train") == 2
    assert dataset.manifest.source_hash is None


def test_corrupt_dataset_is_not_accepted_as_prepared(source, output_directory):
    path = prepare(source, output_directory).path / "relations.parquet"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(CorruptDataError):
        prepare(source, output_directory)


def test_dataset_is_rejected_as_a_source(source, output_directory, tmp_path):
    prepare(source, output_directory)
    with pytest.raises(InputError, match="is a prepared dataset already"):
        prepare(output_directory, tmp_path / "other")


def test_other_files_are_not_overwritten(source, tmp_path):
    for output_path in (source, tmp_path):
        with pytest.raises(InputError, match="exists and is not a dataset"):
            prepare("example", output_path)
    assert source.read_text() == "a\tr\tb\nb\tr\tc\n"


def test_signature_depends_on_source_and_options(source):
    def create_source_table(head):
        return pa.table({"head": pa.array([head]).dictionary_encode(), "relation": ["r"], "tail": ["b"]})

    sources = [source, "example", create_source_table("a"), create_source_table("b")]
    equal_sources = [str(source), "example", create_source_table("a"), create_source_table("b")]
    signatures = list(map(compute_source_signature, sources))
    assert signatures == list(map(compute_source_signature, equal_sources))
    signatures.append(compute_source_signature(source, ReadOptions(strip=True)))
    os.utime(source, (1, 1))
    signatures.append(compute_source_signature(source))
    assert len(set(signatures)) == 6


def test_synthetic_graph_has_requested_shape(tmp_path, output_directory):
    tool = Path(__file__).parents[2] / "tools" / "synth_graph.py"
    flags = ["--entities", "3000", "--relations", "40", "--triples", "9000", "--hub", "2500"]
    assert run_process(sys.executable, tool, tmp_path / "graph", *flags).returncode == 0
    dataset = prepare(tmp_path / "graph", output_directory)
    assert (dataset.entity_count, dataset.relation_count, dataset.count_triples("train")) == (3000, 41, 11_500)
    _, max_degree = dataset.manifest.hubs[0]
    assert max_degree >= 2500
