"""A job's exclusive use of its run directory: the lease, the status, and stop requests."""

import json
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bigkge.errors import InputError, JobInterrupted
from bigkge.graph.preparation import prepare
from bigkge.storage.run_directory import RunDirectory
from bigkge.utils.lease import acquire_lease
from bigkge.utils.signals import STOP_SIGNALS, catch_stop_signals
from tests.support.runs import call_after_interval, read_directory_bytes, train_and_stop, train_run


@pytest.fixture
def fast_lease_renewal(monkeypatch):
    monkeypatch.setattr("bigkge.utils.lease.RENEWAL_INTERVAL_SECONDS", 0.05)


def write_stale_lease(directory, **changes):
    """Write the lease file of this process, with `changes` to its keys. Nothing renews it."""
    lease_path = directory / "lease.1"
    with acquire_lease(directory, print):
        owner = json.loads(lease_path.read_text())
    lease_path.write_text(json.dumps(owner | changes))


@pytest.mark.parametrize(
    "foreign_files",
    [
        {"notes.txt": "user data"},
        {"stop": "user data"},
        {"checkpoints/last.pt": "user data"},
        {"checkpoints/last.pt": "user data", "status.json": '{"state": "finished"}', "run.json": "{}"},
    ],
)
def test_output_directory_with_foreign_files_is_rejected(tmp_path, foreign_files):
    for name, text in foreign_files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    first_file = tmp_path / next(iter(foreign_files))
    for output_directory in (tmp_path, first_file):
        with pytest.raises(InputError, match="not a bigkge run"):
            train_run(output_directory)
    assert read_directory_bytes(tmp_path) == {name: text.encode() for name, text in foreign_files.items()}


def test_failure_is_recorded_and_a_corrected_command_is_accepted(tmp_path):
    with pytest.raises(InputError):
        train_run(tmp_path / "run", source=tmp_path / "missing.tsv")
    status = json.loads((tmp_path / "run/status.json").read_text())
    assert status["state"] == "failed"
    assert "missing.tsv" in status["error"]
    assert train_run(tmp_path / "run").read_state() == "finished"


@pytest.mark.usefixtures("fast_lease_renewal")
def test_second_job_on_an_active_run_is_rejected(tmp_path, uninterrupted_run):
    observed_states = []

    def start_second_job():
        with pytest.raises(InputError, match=f"in use by another job .process {os.getpid()}"):
            train_run(tmp_path)
        observed_states.append(RunDirectory(tmp_path).read_state())

    with call_after_interval(2, start_second_job):
        run = train_run(tmp_path)
    assert observed_states == ["running"]
    assert read_directory_bytes(run.export_path) == read_directory_bytes(uninterrupted_run.export_path)


def test_lease_of_a_dead_local_process_is_acquired_without_waiting(tmp_path, monkeypatch):
    with subprocess.Popen(["true"]) as exited_process:
        pass
    for changes in ({"pid": exited_process.pid}, {"started": "0"}):  # the second simulates a reused pid
        write_stale_lease(tmp_path, **changes)
        monkeypatch.setattr("bigkge.utils.lease.POLL_INTERVAL_SECONDS", None)  # any wait raises TypeError
        with acquire_lease(tmp_path, print) as lease:
            assert lease.is_held()


@pytest.mark.usefixtures("fast_lease_renewal")
def test_lease_of_another_host_is_acquired_after_it_expires(tmp_path, monkeypatch):
    monkeypatch.setattr("bigkge.utils.lease.EXPIRY_SECONDS", 1)
    write_stale_lease(tmp_path, system="another host", started="0")
    messages = []
    with acquire_lease(tmp_path, messages.append):
        assert [path.name for path in tmp_path.iterdir()] == ["lease.2"]
    assert "Waiting up to" in messages[0]


@pytest.mark.usefixtures("fast_lease_renewal")
def test_exactly_one_of_several_concurrent_jobs_acquires_the_lease(tmp_path):
    job_count = 6
    write_stale_lease(tmp_path, started="0")
    start_barrier = threading.Barrier(job_count, timeout=60)
    end_barrier = threading.Barrier(job_count, timeout=60)

    def try_acquire_lease(job_index):
        start_barrier.wait()
        try:
            with acquire_lease(tmp_path, print):
                end_barrier.wait()
                return True
        except InputError:
            end_barrier.wait()
            return False

    with ThreadPoolExecutor(job_count) as executor:
        assert sum(executor.map(try_acquire_lease, range(job_count))) == 1


def test_job_that_lost_its_lease_writes_nothing_more(tmp_path, monkeypatch):
    monkeypatch.setattr("bigkge.utils.lease.EXPIRY_SECONDS", 0)
    run = RunDirectory(tmp_path)
    second_job_files = {}

    def run_second_job():
        train_and_stop(tmp_path, 1)
        second_job_files.update(read_directory_bytes(run.checkpoint_directory))

    with call_after_interval(2, run_second_job), pytest.raises(InputError, match="another job took its lease"):
        train_run(tmp_path, checkpoint_seconds=0)
    assert read_directory_bytes(run.checkpoint_directory) == second_job_files
    assert run.read_state() == "stopped"


@pytest.mark.parametrize("signal_number", STOP_SIGNALS)
def test_signal_saves_a_checkpoint_and_restores_the_handlers(tmp_path, uninterrupted_run, signal_number):
    expected_handlers = list(map(signal.getsignal, STOP_SIGNALS))
    with (
        call_after_interval(3, lambda: signal.raise_signal(signal_number)),
        pytest.raises(JobInterrupted, match="and saved after"),
    ):
        train_run(tmp_path)
    run = RunDirectory(tmp_path)
    assert run.read_state() == "stopped"
    assert len(run.list_checkpoints()) == 1
    assert list(map(signal.getsignal, STOP_SIGNALS)) == expected_handlers
    assert "bigkge-lease" not in [thread.name for thread in threading.enumerate()]

    train_run(tmp_path)
    assert read_directory_bytes(run.export_path) == read_directory_bytes(uninterrupted_run.export_path)


def test_second_sigint_interrupts_immediately(monkeypatch):
    monkeypatch.setattr("bigkge.utils.signals.DUPLICATE_SIGNAL_SECONDS", 0.01)
    with catch_stop_signals() as is_signal_received:
        signal.raise_signal(signal.SIGINT)
        assert is_signal_received()
        time.sleep(0.02)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_signal_stops_dataset_preparation(tmp_path, monkeypatch):
    def signal_and_prepare(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        return prepare(*arguments, **options)

    monkeypatch.setattr("bigkge.jobs.train.prepare", signal_and_prepare)
    with pytest.raises(JobInterrupted, match="while preparing"):
        train_run(tmp_path)
    assert list(read_directory_bytes(tmp_path)) == ["status.json"]
    assert RunDirectory(tmp_path).read_state() == "stopped"


def test_stale_stop_file_does_not_stop_a_new_job(tmp_path):
    train_and_stop(tmp_path, 1).stop_file.touch()
    assert train_run(tmp_path).read_state() == "finished"


def test_job_runs_outside_the_main_thread(tmp_path):
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(train_run, tmp_path).result().read_state() == "finished"
