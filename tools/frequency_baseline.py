"""Print the filtered metrics of ranking entities by their training frequency on the predicted side of the relation.

    python -m tools.frequency_baseline DATASET [--split test] [--limit N]

`--limit` selects the same sample as `bigkge evaluate --limit`.
"""

import json
from pathlib import Path

import numpy as np

from bigkge.evaluation.link_prediction import sample_split
from bigkge.evaluation.metrics import compute_metrics
from bigkge.graph.dataset import HELD_OUT_SPLITS, Dataset
from tools.arguments import create_parser

# The columns of an array of triples.
HEAD = 0
RELATION = 1
TAIL = 2


class FrequencyRanker:
    """Ranks the targets on one side of one relation, given its known (anchor, target) pairs."""

    def __init__(self, anchor_ids: np.ndarray, target_ids: np.ndarray, is_train: np.ndarray, entity_count: int) -> None:
        self._target_ids, inverse_indices = np.unique(target_ids, return_inverse=True)
        self._frequencies = np.bincount(inverse_indices, is_train)
        self._sorted_frequencies = np.sort(self._frequencies)
        self._unseen_entity_count = entity_count - len(self._target_ids)
        order = np.argsort(anchor_ids)
        self._sorted_anchor_ids = anchor_ids[order]
        self._frequencies_by_anchor = self._frequencies[inverse_indices[order]]

    def compute_filtered_rank(self, anchor_id: int, target_id: int) -> float:
        """Return 1 + better_count + tie_count / 2, as for a model. The anchor's known targets are excluded."""
        frequency = self._frequencies[np.searchsorted(self._target_ids, target_id)]
        start, stop = np.searchsorted(self._sorted_anchor_ids, [anchor_id, anchor_id + 1])
        known_frequencies = self._frequencies_by_anchor[start:stop]
        tie_start, tie_stop = np.searchsorted(self._sorted_frequencies, [frequency, frequency + 1])
        better_count = len(self._sorted_frequencies) - tie_stop - (known_frequencies > frequency).sum()
        tie_count = tie_stop - tie_start - (known_frequencies == frequency).sum()
        if frequency == 0:
            tie_count += self._unseen_entity_count
        return 1 + better_count + tie_count / 2


def compute_frequency_ranks(dataset: Dataset, triples: np.ndarray) -> np.ndarray:
    """Return the (2 * len(triples),) filtered ranks of the heads and tails of `triples`, grouped by relation."""
    train_triples = dataset.read_training_triples()
    held_out_triples = np.concatenate([dataset.read_triples(split) for split in HELD_OUT_SPLITS])
    known_triples = np.concatenate([train_triples, np.unique(held_out_triples, axis=0)])
    order = np.argsort(known_triples[:, RELATION], kind="stable")
    offsets = np.searchsorted(known_triples[order, RELATION], np.arange(dataset.relation_count + 1))

    ranks = []
    for relation_id in np.unique(triples[:, RELATION]):
        indices = order[offsets[relation_id] : offsets[relation_id + 1]]
        is_train = indices < len(train_triples)
        relation_triples = triples[triples[:, RELATION] == relation_id]
        for anchor_column, target_column in ((TAIL, HEAD), (HEAD, TAIL)):
            anchor_ids = known_triples[indices, anchor_column]
            target_ids = known_triples[indices, target_column]
            ranker = FrequencyRanker(anchor_ids, target_ids, is_train, dataset.entity_count)
            for triple in relation_triples:
                ranks.append(ranker.compute_filtered_rank(triple[anchor_column], triple[target_column]))
    return np.array(ranks)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", choices=HELD_OUT_SPLITS, default="test")
    parser.add_argument("--limit", type=int, help="maximum number of triples to rank")
    args = parser.parse_args()
    dataset = Dataset(args.dataset)
    ranks = compute_frequency_ranks(dataset, sample_split(dataset, args.split, args.limit))
    print(json.dumps(compute_metrics(ranks)))


if __name__ == "__main__":
    main()
