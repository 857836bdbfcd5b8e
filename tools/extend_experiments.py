"""Hold out relations of FB15k and entities of FB15k-237, train without them, and measure `extend`.

    python -m tools.extend_experiments --fb15k SOURCE --fb15k-237 SOURCE --work-directory DIRECTORY [--split valid]

Other flags are passed to `extend`. It prints a table for the relations and two for the entities, and writes
`few-examples.png` to the work directory. Ranks are filtered by the complete graph. A finished run is not repeated, so
the times are valid only in an empty work directory.
"""

import random
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import bigkge
from bigkge.distributed.context import init_single_process
from bigkge.evaluation.metrics import compute_metrics
from bigkge.evaluation.ranker import Ranker
from bigkge.graph.dataset import DatasetSubset
from bigkge.inference.query_encoding import Query
from bigkge.inference.trained_model import TrainedModel
from bigkge.storage.run_directory import RunDirectory, open_snapshot
from bigkge.storage.table_io import create_model_from_snapshot, load_embeddings
from tools.arguments import add_work_directory_flag, create_parser
from tools.commands import run_bigkge, run_bigkge_json
from tools.markdown_tables import print_table
from tools.timing import measure_seconds
from tools.tsv_files import SPLITS, NamedTriple, read_split, write_source

NEW_RELATION_COUNT = 40
EXAMPLE_COUNTS = (1, 10, 100, 1000)
NEW_ENTITY_FRACTION = 0.05
RESCORED_TRIPLE_COUNT = 10_000


def train_run(run_path: Path, *flags: object, **splits: list[NamedTriple]) -> float:
    """Run `train` on `splits` and return its duration in seconds."""
    source = write_source(run_path.with_suffix(".source"), **splits)
    return measure_seconds(run_bigkge, "train", "--data", source, "--out", run_path, "--no-evaluate", *flags)


def extend_run(base_path: Path, run_path: Path, *flags: object, **splits: list[NamedTriple]) -> float:
    """Run `extend` on `splits` and return its duration in seconds."""
    source = write_source(run_path.with_suffix(".source"), **splits)
    return measure_seconds(run_bigkge, "extend", base_path, "--data", source, "--out", run_path, *flags)


def group_by_relation(triples: list[NamedTriple]) -> dict[str, list[NamedTriple]]:
    """Return the triples of each relation, sorted by relation name."""
    groups = defaultdict(list)
    for triple in triples:
        groups[triple.relation].append(triple)
    return dict(sorted(groups.items()))


def evaluate_new_relations(source: Path, work_directory: Path, split: str, extend_flags: list[str]) -> None:
    graph = {name: read_split(source, name) for name in SPLITS}
    rng = random.Random(0)
    triple_counts = Counter(triple.relation for triple in graph["train"])
    eligible_relations = sorted(name for name, count in triple_counts.items() if count >= max(EXAMPLE_COUNTS))
    new_relations = set(rng.sample(eligible_relations, NEW_RELATION_COUNT))
    new_splits = {name: [triple for triple in graph[name] if triple.relation in new_relations] for name in SPLITS}
    all_new_triples = {triple for triples in new_splits.values() for triple in triples}
    examples = group_by_relation(new_splits["train"])
    for triples in examples.values():
        rng.shuffle(triples)

    base_path = work_directory / "without-relations"
    base_triples = [triple for triple in graph["train"] if triple.relation not in new_relations]
    train_run(base_path, "--dim", 128, "--negatives", 64, train=base_triples)
    rescored_triples = base_triples[:RESCORED_TRIPLE_COUNT]
    base_scores = bigkge.load(base_path).score(rescored_triples)["score"]

    rows = []
    hits_percentages = []
    test_triples = new_splits[split]
    for example_count in EXAMPLE_COUNTS:
        run_path = work_directory / f"{split}-{example_count}-examples"
        train_triples = [triple for triples in examples.values() for triple in triples[:example_count]]
        # The valid split is used only to filter the ranks.
        filter_triples = sorted(all_new_triples - {*train_triples, *test_triples})
        extend_run(base_path, run_path, *extend_flags, train=train_triples, valid=filter_triples, test=test_triples)
        scores = bigkge.load(run_path).score(rescored_triples)["score"]
        score_status = "unchanged" if scores == base_scores else "CHANGED"
        metrics = run_bigkge_json("evaluate", run_path, "--limit", 5000)["filtered"]
        rows.append((example_count, f"{metrics['hits@10']:.1%}", f"{metrics['mrr']:.3f}", score_status))
        hits_percentages.append(100 * metrics["hits@10"])
    print_table(("examples per relation", "Hits@10", "MRR", "old relations' scores"), rows)
    plot_hits(hits_percentages, work_directory / "few-examples.png")


def plot_hits(hits_percentages: list[float], output_path: Path) -> None:
    figure = Figure((4.5, 3), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(EXAMPLE_COUNTS, hits_percentages, "o-")
    axes.set(xlabel="examples of each new relation", ylabel="filtered Hits@10 (%)", ylim=(0, 100))
    figure.savefig(output_path, dpi=110)


def evaluate_new_entities(source: Path, work_directory: Path, split: str, extend_flags: list[str]) -> None:
    graph = {name: read_split(source, name) for name in SPLITS}
    entities = collect_entities(graph["train"])
    held_out_entities = set(random.Random(0).sample(sorted(entities), round(NEW_ENTITY_FRACTION * len(entities))))
    base_triples = select_triples(graph["train"], entities - held_out_entities)
    added_triples = [triple for triple in graph["train"] if held_out_entities & {triple.head, triple.tail}]
    base_entities = collect_entities(base_triples)
    known_triples = [triple for triples in graph.values() for triple in triples]

    base_path = work_directory / "without-entities"
    train_run(base_path, train=base_triples)
    old_triples = select_triples(graph[split], base_entities)
    base_mrr = compute_mrr(base_path, old_triples, known_triples)
    print(f"The base model's MRR on {len(old_triples):,} old triples is {base_mrr:.3f}.")

    cases = {"all-triples": added_triples, "one-triple": sample_one_triple_each(added_triples, held_out_entities)}
    for case, case_triples in cases.items():
        extended_path = work_directory / f"{case}-extended"
        retrained_path = work_directory / f"{case}-retrained"
        extend_seconds = extend_run(base_path, extended_path, *extend_flags, train=case_triples)
        retrain_seconds = train_run(retrained_path, train=base_triples + case_triples)

        new_entities = collect_entities(case_triples) - base_entities
        new_triples = sorted(set(select_triples(graph[split], base_entities | new_entities)) - set(old_triples))
        rows = []
        runs = [("extend", extended_path, extend_seconds), ("retraining", retrained_path, retrain_seconds)]
        for method, run_path, seconds in runs:
            old_mrr = compute_mrr(run_path, old_triples, known_triples)
            new_mrr = compute_mrr(run_path, new_triples, known_triples)
            top_fraction = compute_top_answer_fraction(run_path, old_triples, new_entities)
            rows.append((method, f"{old_mrr:.3f}", f"{new_mrr:.3f}", f"{top_fraction:.1%}", f"{seconds:.1f} s"))
        row_status = "unchanged" if has_same_base_rows(base_path, extended_path) else "CHANGED"
        print(f"{case}: {len(new_entities)} new entities, {len(new_triples):,} new triples, old rows {row_status}.")
        print_table(("method", "MRR, old", "MRR, new", "old queries with a new top answer", "command time"), rows)


def collect_entities(triples: list[NamedTriple]) -> set[str]:
    return {name for triple in triples for name in (triple.head, triple.tail)}


def select_triples(triples: list[NamedTriple], entities: set[str]) -> list[NamedTriple]:
    """Return the triples whose head and tail are both in `entities`."""
    return [triple for triple in triples if triple.head in entities and triple.tail in entities]


def sample_one_triple_each(triples: list[NamedTriple], entities: set[str]) -> list[NamedTriple]:
    """Return, for each of `entities`, one random triple that links it to an entity outside that set."""
    candidates = [triple for triple in triples if (triple.head in entities) != (triple.tail in entities)]
    random.Random(0).shuffle(candidates)
    triple_by_entity = {triple.head if triple.head in entities else triple.tail: triple for triple in candidates}
    return list(triple_by_entity.values())


def encode_triples(model: TrainedModel, triples: list[NamedTriple]) -> np.ndarray:
    """Return the (n, 3) ids of the triples whose names are all in the model's vocabularies."""
    entity_ids = {name: index for index, name in enumerate(model.entities.to_pylist())}
    relation_ids = {name: index for index, name in enumerate(model.relations.to_pylist())}
    encoded_triples = [
        (entity_ids[triple.head], relation_ids[triple.relation], entity_ids[triple.tail])
        for triple in select_triples(triples, set(entity_ids))
        if triple.relation in relation_ids
    ]
    return np.array(encoded_triples, np.int32)


def compute_mrr(run_path: Path, triples: list[NamedTriple], known_triples: list[NamedTriple]) -> float:
    """Return the MRR of `triples`, filtered by `known_triples`, which must include them."""
    context = init_single_process("extend_experiments", "cpu", None)
    model = bigkge.load(run_path)
    snapshot = open_snapshot(run_path)
    filter_dataset = DatasetSubset(RunDirectory(run_path).dataset_path, encode_triples(model, known_triples))
    ranker = Ranker(context, filter_dataset, encode_triples(model, triples))
    ranks = ranker.compute_ranks(load_embeddings(context, snapshot), create_model_from_snapshot(snapshot))
    return compute_metrics(ranks.filtered.flatten())["mrr"]


def compute_top_answer_fraction(run_path: Path, triples: list[NamedTriple], entities: set[str]) -> float:
    """Return the fraction of the triples' head and tail queries whose top answer from `predict` is in `entities`."""
    model = bigkge.load(run_path)
    queries_by_role: dict[str, list[Query]] = {
        "head": [(None, triple.relation, triple.tail) for triple in triples],
        "tail": [(triple.head, triple.relation, None) for triple in triples],
    }
    answers = []
    for role, queries in queries_by_role.items():
        for table in model.predict_batches(queries, top=1):
            answers += table[role].to_pylist()
    return sum(answer in entities for answer in answers) / len(answers)


def has_same_base_rows(base_path: Path, extended_path: Path) -> bool:
    """Return whether the extended run's export starts with the base run's parameters, bit for bit."""
    base = open_snapshot(base_path)
    extended = open_snapshot(extended_path)
    for name in base.arrays.keys() - {"entity", "relation", "entity_degree", "relation_count"}:
        base_rows = base.read_array(name)
        if not np.array_equal(base_rows, extended.read_array(name)[: len(base_rows)]):
            return False
    return True


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--fb15k", type=Path, metavar="SOURCE")
    parser.add_argument("--fb15k-237", type=Path, metavar="SOURCE")
    add_work_directory_flag(parser)
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    args, extend_flags = parser.parse_known_args()
    if args.fb15k:
        evaluate_new_relations(args.fb15k, args.work_directory, args.split, extend_flags)
    if args.fb15k_237:
        evaluate_new_entities(args.fb15k_237, args.work_directory, args.split, extend_flags)


if __name__ == "__main__":
    main()
