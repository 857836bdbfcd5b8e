"""Failure detection while no collective fails, as under NCCL, where the survivors block."""

import json
import os
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bigkge.distributed.context import init_distributed, shutdown_distributed
from bigkge.distributed.exit_detection import wait_for_listener_exit
from bigkge.errors import InputError
from bigkge.jobs.run_session import open_run_session
from bigkge.storage.run_directory import RunDirectory
from tests.support.forked import run_command_on_ranks
from tests.support.process_groups import FORK_SERVER, create_agent_store

HOST_NAME = socket.gethostname()
LONG_TIMEOUT_ENVIRONMENT = {"BIGKGE_SILENCE_SECONDS": 3600}  # so the heartbeat timeout cannot end a test's job
SHORT_TIMEOUT_SECONDS = 3


def kill_this_process():
    signal.raise_signal(signal.SIGKILL)


def raise_input_error():
    raise InputError("injected error")


def fail_while_others_block(rank, run_path, failing_ranks, fail, ranks_per_host=8):
    os.environ["GROUP_RANK"] = str(rank // ranks_per_host)
    context = init_distributed("cpu")
    with open_run_session(context, RunDirectory(run_path)):
        time.sleep(1)  # the adjacent ranks connect in the background
        context.barrier()
        if rank in failing_ranks:
            fail()
        threading.Event().wait()


def get_error_lines(result):
    return [line for line in result.output.splitlines() if line.startswith("bigkge:")]


def read_status(run_path):
    status = json.loads((run_path / "status.json").read_text())
    return status["state"], status.get("error")


@pytest.mark.parametrize(
    ("world_size", "ranks_per_host", "dead_ranks", "reporting_ranks"),
    [(3, 3, [0], [1]), (3, 1, [1], [0, 2]), (4, 4, [1, 2, 3], [0])],
    ids=["rank 0", "the only rank of a host", "a rank whose adjacent ranks die too"],
)
def test_dead_ranks_are_named_while_survivors_block(tmp_path, world_size, ranks_per_host, dead_ranks, reporting_ranks):
    arguments = (tmp_path, dead_ranks, kill_this_process, ranks_per_host)
    results = run_command_on_ranks(world_size, fail_while_others_block, *arguments, **LONG_TIMEOUT_ENVIRONMENT)
    message = ", ".join(f"rank {rank} on {HOST_NAME}" for rank in dead_ranks) + " died"
    for rank, result in enumerate(results):
        assert result.exit_code == (-signal.SIGKILL if rank in dead_ranks else 1)
        assert get_error_lines(result) == ([f"bigkge: {message}"] if rank in reporting_ranks else [])
    assert read_status(tmp_path) == ("failed", message)


def test_error_on_one_rank_ends_blocked_survivors(tmp_path):
    arguments = (tmp_path, [0], raise_input_error)
    results = run_command_on_ranks(2, fail_while_others_block, *arguments, **LONG_TIMEOUT_ENVIRONMENT)
    assert [result.exit_code for result in results] == [2, 1]
    assert [get_error_lines(result) for result in results] == [["bigkge: injected error"], []]
    assert read_status(tmp_path) == ("failed", "injected error")


def serve_store(pipe):
    store = create_agent_store()
    pipe.send(store.port)
    threading.Event().wait()


@pytest.fixture
def agent():
    """A process that serves the store as torchrun does, and the environment that directs ranks to it."""
    parent_pipe, child_pipe = FORK_SERVER.Pipe()
    process = FORK_SERVER.Process(target=serve_store, args=(child_pipe,))
    process.start()
    yield process.pid, {"MASTER_PORT": parent_pipe.recv()}
    process.kill()
    process.join()


def kill_first_host(rank, run_path, agent_pid):
    def kill_agent_and_rank():
        os.kill(agent_pid, signal.SIGKILL)
        kill_this_process()

    fail_while_others_block(rank, run_path, [0], kill_agent_and_rank, ranks_per_host=1)


def test_rank_that_dies_with_the_store_is_named(tmp_path, agent):
    agent_pid, environment = agent
    results = run_command_on_ranks(2, kill_first_host, tmp_path, agent_pid, **environment, **LONG_TIMEOUT_ENVIRONMENT)
    assert results[1].exit_code == 1
    assert read_status(tmp_path) == ("failed", f"rank 0 on {HOST_NAME} died")


def suspend_processes(context, pids, seconds):
    """Rank 0 stops the processes `pids`, which may include itself. A child process continues them."""
    if context.rank == 0:
        pid_list = " ".join(map(str, pids))
        script = f"kill -STOP {pid_list}; sleep {seconds}; kill -CONT {pid_list}"
        assert os.spawnlp(os.P_WAIT, "sh", "sh", "-c", script) == 0
    context.barrier()
    time.sleep(1)  # the monitor threads run again


def run_with_suspensions(rank, run_path, agent_pid):
    context = init_distributed("cpu")
    with open_run_session(context, RunDirectory(run_path)):
        other_pid = int(context.broadcast_first_error(str(os.getpid()) if rank == 1 else ""))
        suspend_processes(context, [other_pid], SHORT_TIMEOUT_SECONDS / 3)
        suspend_processes(context, [agent_pid], SHORT_TIMEOUT_SECONDS + 1)
        suspend_processes(context, [agent_pid, other_pid, os.getpid()], SHORT_TIMEOUT_SECONDS + 1)
    shutdown_distributed(context)


def test_suspended_rank_agent_or_job_is_not_reported(tmp_path, agent):
    agent_pid, environment = agent
    results = run_command_on_ranks(
        2, run_with_suspensions, tmp_path, agent_pid, BIGKGE_SILENCE_SECONDS=SHORT_TIMEOUT_SECONDS, **environment
    )
    assert [result.exit_code for result in results] == [0, 0], results
    assert read_status(tmp_path) == ("finished", None)


def test_reset_connection_is_not_an_exit():
    with ThreadPoolExecutor() as executor:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(60)
            address = listener.getsockname()
            future = executor.submit(wait_for_listener_exit, address)
            for _ in range(2):  # the second connection shows that it still waits
                connection, _ = listener.accept()
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                connection.close()
            assert not future.done()
        future.result()


def test_refused_first_connection_is_not_an_exit():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError):
            wait_for_listener_exit(unused_socket.getsockname())
