"""Run a command, prefix each line of its output with the elapsed time, and report its processes' peak memory.

    python -m tools.profile_command torchrun --nproc_per_node=8 -m bigkge.train ...

Memory is the proportional set size (PSS), which counts a shared page once. The peak total must last for two samples.
"""

import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

SAMPLE_INTERVAL_SECONDS = 2


def read_process_tree_memory(pid: int) -> list[int]:
    """Return the PSS in bytes of process `pid` and of each of its descendants."""
    byte_counts: list[int] = []
    with suppress(OSError):  # The process may exit at any time.
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        for kibibytes in re.findall(r"^Pss: +(\d+)", rollup, re.MULTILINE):
            byte_counts.append(1024 * int(kibibytes))
        for children_file in Path(f"/proc/{pid}/task").glob("*/children"):
            for child_pid in children_file.read_text().split():
                byte_counts += read_process_tree_memory(int(child_pid))
    return byte_counts


def collect_memory_samples(pid: int, samples: list[list[int]]) -> None:
    while True:
        samples.append(read_process_tree_memory(pid))
        time.sleep(SAMPLE_INTERVAL_SECONDS)


def format_peak_memory(samples: list[list[int]]) -> str:
    # While ranks exit one after another, a single sample can count their shared pages more than once.
    totals = [sum(sample) for sample in samples]
    peak_total = max((min(pair) for pair in pairwise(totals)), default=0)
    peak_process = max((byte_count for sample in samples for byte_count in sample), default=0)
    return f"peak memory {peak_total / 1e9:.2f} GB, {peak_process / 1e9:.2f} GB in one process"


def main() -> None:
    start_time = time.monotonic()

    def print_with_elapsed_time(line: str) -> None:
        print(f"{time.monotonic() - start_time:7.1f} s  {line}", flush=True)

    samples: list[list[int]] = []
    process = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    threading.Thread(target=collect_memory_samples, args=(process.pid, samples), daemon=True).start()
    for line in process.stdout or ():
        print_with_elapsed_time(line.removesuffix("\n"))
    exit_status = process.wait()
    print_with_elapsed_time(format_peak_memory(samples.copy()))
    sys.exit(exit_status)


if __name__ == "__main__":
    main()
