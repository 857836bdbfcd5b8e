"""Compare two single-thread ranks on `exchange` with two threads on `shared`, and compute the rate of many hosts.

    python -m tools.benchmark_exchange DATASET [--hosts] [FLAG OF tools.benchmark_training...]

With --hosts it also counts the bytes of eight ranks, and prints the table in docs/cluster.md.
"""

from pathlib import Path

from bigkge.graph.dataset import Dataset
from tools.arguments import create_parser
from tools.benchmark import measure_training
from tools.markdown_tables import print_table

HOST_COUNTS = (1, 2, 4, 8, 16, 32, 64)
RANKS_PER_HOST = 16
LINK_GIGABITS = (10, 100)
COUNTED_WORLD_SIZE = 8


def compute_rate(
    host_count: int, gigabits: int, seconds_per_triple: float, seconds_per_byte: float, byte_count: float
) -> float:
    """Return the triples per second that the cores and the links both allow. One host uses `shared`.

    `byte_count` is for a triple on COUNTED_WORLD_SIZE ranks. It grows with the fraction of rows that are remote.
    """
    world_size = host_count * RANKS_PER_HOST
    if host_count == 1:
        return world_size / seconds_per_triple
    bytes_if_all_remote = byte_count / (1 - 1 / COUNTED_WORLD_SIZE)
    core_rate = world_size / (seconds_per_triple + seconds_per_byte * bytes_if_all_remote * (1 - 1 / world_size))
    link_rate = host_count * gigabits * 1e9 / 8 / (bytes_if_all_remote * (1 - 1 / host_count))
    return min(core_rate, link_rate)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--hosts", action="store_true", help="also compute the rate of 1 to 64 hosts")
    args, flags = parser.parse_known_args()
    dataset = Dataset(args.dataset)
    exchange_flags = (*flags, "--transport", "exchange", "--threads", 1)

    shared_rate = measure_training(dataset, *flags, "--threads", 2)["triples_per_second"]
    exchange = measure_training(dataset, *exchange_flags, world_size=2)
    exchange_rate = exchange["triples_per_second"]
    print(
        f"shared {shared_rate / 1e6:.3f} M/s, exchange {exchange_rate / 1e6:.3f} M/s, "
        f"ratio {exchange_rate / shared_rate:.2f}, {exchange['bytes_per_triple']:.0f} bytes per triple, "
        f"{exchange['wait_fraction']:.0%} waiting",
        flush=True,
    )
    if not args.hosts:
        return

    seconds_per_triple = 2 / shared_rate
    seconds_per_byte = (2 / exchange_rate - seconds_per_triple) / exchange["bytes_per_triple"]
    byte_count = measure_training(dataset, *exchange_flags, world_size=COUNTED_WORLD_SIZE)["bytes_per_triple"]
    print(f"{byte_count:.0f} bytes per triple on {COUNTED_WORLD_SIZE} ranks")
    rows = []
    for gigabits in LINK_GIGABITS:
        rates = [
            compute_rate(count, gigabits, seconds_per_triple, seconds_per_byte, byte_count) for count in HOST_COUNTS
        ]
        rows.append([f"{gigabits} Gbit/s", *(f"{rate / 1e6:.3g}" for rate in rates)])
    print_table(["hosts", *map(str, HOST_COUNTS)], rows)


if __name__ == "__main__":
    main()
