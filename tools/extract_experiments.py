"""Measure `extract` with TransH and TransE on New York Times mentions, and on simulated text scores for FB15k-237.

    python -m tools.extract_experiments --nyt-fb DIRECTORY --fb15k-237 SOURCE --work-directory DIRECTORY

The --nyt-fb directory contains mentions, train, test-pairs and judged, each as `.tsv` or `.tsv.gz`. Each model extracts
twice: for all pairs, and for half of them with a combination that is learned on the other half. Each extraction writes
its precision-recall curves to a subdirectory of the work directory.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa

from bigkge.extraction.fact_ranking import METHODS
from bigkge.graph.labelled_triples import generate_negative_triples
from bigkge.graph.preparation import prepare
from tools.arguments import add_work_directory_flag, create_parser
from tools.commands import run_bigkge, run_bigkge_json
from tools.markdown_tables import print_table
from tools.tsv_files import find_split_file, write_rows

MODEL_NAMES = ("transh", "transe")
POSITIVE_SCORE_MEAN = 1.0  # simulated scores have unit variance, and a mean of 0 for negative triples


def compare_models(
    work_directory: Path, name: str, train_flags: list[object], extract_flags: list[object], valid_path: Path
) -> None:
    """Train and run `extract` with each model, and print the average precision of each ranking method."""
    rows = []
    for model_name in MODEL_NAMES:
        run_path = work_directory / f"{name}-{model_name}"
        run_bigkge("train", "--out", run_path, "--model", model_name, "--no-evaluate", *train_flags)
        for suffix, flags in (("facts", []), ("learned", ["--valid-labels", valid_path])):
            output_directory = work_directory / f"{name}-{model_name}-{suffix}"
            summary = run_bigkge_json("extract", run_path, "--out", output_directory, *extract_flags, *flags)
            for scope in ("all", "covered"):
                metrics = summary[scope]
                precisions = {method: f"{value:.3f}" for method, value in metrics["average_precision"].items()}
                cells = [precisions.get(method, "") for method in METHODS]
                rows.append((model_name, scope, metrics["judged"], metrics["true"], *cells))
    print_table((name, "pairs", "labelled facts", "true facts", *METHODS), rows)


def read_rows(path: Path) -> list[list[str]]:
    with pa.input_stream(path) as stream:
        return [line.split("\t") for line in stream.read().decode().splitlines()]


def evaluate_nyt_mentions(source: Path, work_directory: Path) -> None:
    train_path = find_split_file(source, "train")
    pairs_path = find_split_file(source, "test-pairs")
    mentions_path = find_split_file(source, "mentions")
    labels_path = find_split_file(source, "judged")
    valid_pairs = {(row[0], row[1]) for row in read_rows(pairs_path)[::2]}
    valid_rows = [row for row in read_rows(labels_path) if (row[0], row[2]) in valid_pairs]
    valid_path = write_rows(work_directory / "nyt-fb-valid-labels.tsv", valid_rows)
    compare_models(
        work_directory,
        "nyt-fb",
        train_flags=["--data", train_path, "--exclude-pairs", pairs_path],
        extract_flags=["--mentions", mentions_path, "--pairs", pairs_path, "--labels", labels_path],
        valid_path=valid_path,
    )


def evaluate_simulated_scores(source: Path, work_directory: Path) -> None:
    """Give each test triple, and one negative triple generated from it, a normally distributed text score."""
    dataset = prepare(source, work_directory / "fb15k-237")
    rng = np.random.default_rng(0)
    positives = dataset.read_triples("test")
    (negatives,) = generate_negative_triples(dataset, [positives], [rng])
    triples = np.concatenate([positives, negatives])
    # Keep one relation for each entity pair.
    _, first_indices = np.unique(triples[:, [0, 2]], axis=0, return_index=True)
    labels = (first_indices < len(positives)).astype(int)
    scores = rng.normal(POSITIVE_SCORE_MEAN * labels)

    entity_names = dataset.entity_table(0, dataset.entity_count)["name"].to_numpy()
    relation_names = dataset.relation_table["name"].to_numpy()
    head_ids, relation_ids, tail_ids = triples[first_indices].T
    heads = entity_names[head_ids]
    relations = relation_names[relation_ids]
    tails = entity_names[tail_ids]

    def write_columns(name: str, *columns: np.ndarray) -> Path:
        return write_rows(work_directory / f"simulated-{name}.tsv", zip(*columns, strict=True))

    pairs_path = write_columns("pairs", heads, tails)
    scores_path = write_columns("text-scores", heads, relations, tails, scores)
    labels_path = write_columns("labels", heads, relations, tails, labels)
    valid_path = write_columns("valid-labels", heads[::2], relations[::2], tails[::2], labels[::2])
    compare_models(
        work_directory,
        "simulated",
        train_flags=["--data", source, "--exclude-pairs", pairs_path, "--dim", 128, "--negatives", 64],
        extract_flags=["--text-scores", scores_path, "--labels", labels_path],
        valid_path=valid_path,
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--nyt-fb", type=Path, metavar="DIRECTORY")
    parser.add_argument("--fb15k-237", type=Path, metavar="SOURCE")
    add_work_directory_flag(parser)
    args = parser.parse_args()
    if args.nyt_fb:
        evaluate_nyt_mentions(args.nyt_fb, args.work_directory)
    if args.fb15k_237:
        evaluate_simulated_scores(args.fb15k_237, args.work_directory)


if __name__ == "__main__":
    main()
