"""The valid and test splits: those that the source brings, and those that --holdout makes."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from bigkge.errors import InputError
from bigkge.graph.preprocessing.external_shuffle import Block, Shuffle
from bigkge.utils.arrays import table_of
from bigkge.utils.hashing import hash_triples

HELD_OUT = ("valid", "test")


class HeldOut:
    """One split's rows, repeats included, in the same seeded order as the training triples."""

    def __init__(self, triples: np.ndarray, labels: np.ndarray | None, seed: int) -> None:
        hashes = hash_triples(triples, seed)
        order = np.lexsort((triples[:, 1], hashes) if labels is None else (labels, triples[:, 1], hashes))
        self.triples, self._hashes = triples[order], hashes[order]
        self.labels = None if labels is None else labels[order]
        self.in_train = np.zeros(len(triples), bool)

    def mark(self, block: Block) -> None:
        """Note the rows that this block of training triples holds."""
        rows = slice(self._hashes.searchsorted(block.hashes[0]), self._hashes.searchsorted(block.hashes[-1], "right"))
        self.in_train[rows] = block.holds(self.triples[rows], self._hashes[rows])

    def table(self) -> pa.Table:
        head, relation, tail = self.triples.T
        labels = {} if self.labels is None else {"label": self.labels}
        return table_of(head=head, relation=relation, tail=tail, in_train=self.in_train, **labels)


def spare_triples(blocks: Iterable[Block], entities: int, relations: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each block's triples, and a mask of those whose three names all occur in an earlier triple."""
    seen_entities, seen_relations = np.zeros(entities, bool), np.zeros(relations, bool)
    for block in blocks:
        spare = np.ones(len(block.triples), bool)
        for seen, columns in ((seen_entities, [0, 2]), (seen_relations, [1])):
            ids = block.triples[:, columns].ravel()
            fresh = np.flatnonzero(~seen[ids])
            new_ids, first = np.unique(ids[fresh], return_index=True)
            spare[fresh[first] // len(columns)] = False
            seen[new_ids] = True
        yield block.triples, spare


def hold_out(
    shuffle: Shuffle, entities: int, relations: int, fraction: float, taken: list[np.ndarray]
) -> Iterator[np.ndarray]:
    """Yield the triples that stay in train, and append to `taken` twice `fraction` of all, or as many as are spare.

    The last spare triples are taken, since early in the order only triples between hubs are spare.
    """
    total = spare_total = 0
    for _, spare in spare_triples(shuffle.blocks(), entities, relations):
        total += len(spare)
        spare_total += int(spare.sum())
    if spare_total < 2:
        raise InputError("--holdout cannot make valid and test splits: train needs its triples to keep every name")
    to_pass = spare_total - 2 * min(max(1, round(fraction * total)), spare_total // 2)
    for triples, spare in spare_triples(shuffle.blocks(), entities, relations):
        rows = np.flatnonzero(spare)
        chosen = rows[to_pass:]
        to_pass = max(0, to_pass - len(rows))
        taken.append(triples[chosen])
        yield np.delete(triples, chosen, axis=0)
