"""Compare `train --init` with a cold run, on snapshots of a graph that each add 5% of the triples and remove 5%.

    python -m tools.init_experiments --source SOURCE --work-directory DIRECTORY [--snapshots 10] [--split valid]

Snapshot 0 is trained cold, and each later one with `--init` from its predecessor. The last is also trained cold. Other
flags, such as `--model complex`, are passed to the cold runs. A finished run is not repeated, so the times are valid
only in an empty work directory, and with compiled kernels: the run on snapshot 0 compiles them.
"""

import random
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage

from bigkge.distributed.context import count_available_cores
from bigkge.storage.run_directory import open_snapshot
from tools.arguments import add_work_directory_flag, create_parser
from tools.commands import run_bigkge
from tools.extend_experiments import collect_entities, compute_mrr, select_triples
from tools.markdown_tables import print_table
from tools.timing import measure_seconds
from tools.tsv_files import SPLITS, NamedTriple, read_split, write_source

FOLDS_PER_SNAPSHOT = 20  # consecutive snapshots differ by one fold at each end
TRANSIENT_ENTITY_FRACTION = 0.1  # these have all their triples in one fold, so they are added and removed with it

type Splits = dict[str, list[NamedTriple]]


def split_into_folds(triples: list[NamedTriple], fold_count: int) -> list[list[NamedTriple]]:
    """Return disjoint folds of equal size."""
    rng = random.Random(0)
    entities = sorted(collect_entities(triples))
    transient_entities = rng.sample(entities, round(TRANSIENT_ENTITY_FRACTION * len(entities)))
    key_by_entity = {entity: rng.random() for entity in transient_entities}

    def draw_sort_key(triple: NamedTriple) -> float:
        return key_by_entity.get(triple.head) or key_by_entity.get(triple.tail) or rng.random()

    ordered = sorted(triples, key=draw_sort_key)
    fold_size = len(ordered) // fold_count
    return [ordered[index * fold_size : (index + 1) * fold_size] for index in range(fold_count)]


def generate_snapshots(graph: Splits, change_count: int) -> Iterator[Splits]:
    """Yield `change_count` + 1 snapshots. An added triple is in no earlier one, and a removed one never returns."""
    folds = split_into_folds(graph["train"], FOLDS_PER_SNAPSHOT + change_count)
    for index in range(change_count + 1):
        train_triples = list(chain.from_iterable(folds[index : index + FOLDS_PER_SNAPSHOT]))
        entities = collect_entities(train_triples)
        yield {"train": train_triples} | {split: select_triples(graph[split], entities) for split in SPLITS[1:]}


def train_run(source: Path, run_path: Path, *flags: object) -> tuple[float, float]:
    """Run `train`, and return its wall-clock seconds and its CPU seconds."""
    start_usage = getrusage(RUSAGE_CHILDREN)
    seconds = measure_seconds(run_bigkge, "train", "--data", source, "--out", run_path, *flags)
    usage = getrusage(RUSAGE_CHILDREN)
    return seconds, usage.ru_utime + usage.ru_stime - start_usage.ru_utime - start_usage.ru_stime


def compare_runs(graph: Splits, directory: Path, change_count: int, split: str, threads: int, flags: list[str]) -> None:
    snapshots = list(generate_snapshots(graph, change_count))
    sources = [write_source(directory / f"snapshot-{index}", **splits) for index, splits in enumerate(snapshots)]
    run_paths = [directory / f"run-{index}" for index in range(len(snapshots))]
    cold_path = directory / "cold"
    times = {run_paths[0]: train_run(sources[0], run_paths[0], "--threads", threads, *flags)}
    for source, run_path, init_path in zip(sources[1:], run_paths[1:], run_paths, strict=False):
        times[run_path] = train_run(source, run_path, "--threads", threads, "--init", init_path)
    times[cold_path] = train_run(sources[-1], cold_path, "--threads", threads, *flags)

    previous_triples = snapshots[-2]["train"]
    current_triples = snapshots[-1]["train"]
    common_entities = collect_entities(previous_triples) & collect_entities(current_triples)
    removed_triples = select_triples(sorted(set(previous_triples) - set(current_triples)), common_entities)
    known_triples = list(chain.from_iterable(graph.values()))

    def create_row(label: str, run_path: Path) -> tuple[object, ...]:
        mrr = compute_mrr(run_path, snapshots[-1][split], known_triples)
        removed_mrr = compute_mrr(run_path, removed_triples, known_triples)
        seconds, cpu_seconds = times[run_path]
        epochs = open_snapshot(run_path).config.epochs
        return label, epochs, f"{mrr:.4f}", f"{removed_mrr:.4f}", f"{seconds:.1f}", f"{cpu_seconds:.1f}"

    runs = {"previous snapshot": run_paths[-2], "--init": run_paths[-1], "cold": cold_path}
    header = ("run", "epochs", f"{split} MRR", "MRR of the removed triples", "seconds", "CPU seconds")
    print_table(header, (create_row(label, run_path) for label, run_path in runs.items()))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--source", type=Path, required=True)
    add_work_directory_flag(parser)
    parser.add_argument("--snapshots", type=int, default=1, help="number of snapshots that follow the first")
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--threads", type=int, default=count_available_cores())
    args, cold_flags = parser.parse_known_args()
    graph = {split: read_split(args.source, split) for split in SPLITS}
    compare_runs(graph, args.work_directory, args.snapshots, args.split, args.threads, cold_flags)


if __name__ == "__main__":
    main()
