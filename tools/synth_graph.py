"""Write a learnable synthetic knowledge graph with FB5M's size and Freebase-like degree skew.

    python -m tools.synth_graph OUT [--scale 0.1] [--seed 0]
    python -m tools.synth_graph OUT --entities 1000000 --relations 23382 --triples 17500000     FB1M's shape
    python -m tools.synth_graph OUT --hub 5000000                                               one very large hub

Entities belong to groups on a three-dimensional lattice. An ordinary relation links a head to a Zipf-distributed member
of the same or an adjacent group. An attribute relation, such as gender or nationality, links it to one of a few hubs.
A few entities therefore have hundreds of thousands of triples, while the median entity has five.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tools.arguments import create_parser

FB5M_ENTITY_COUNT = 5_385_322
FB5M_RELATION_COUNT = 1_192
FB5M_SPLIT_SIZES = {"train": 19_193_556, "valid": 50_000, "test": 59_071}
MIN_ENTITY_COUNT = 8  # one for each group of the smallest lattice
ENTITIES_PER_GROUP = 2_500
HEADS_PER_BATCH = 1_000_000
ATTRIBUTE_RELATION_INTERVAL = 7
HUB_ID_STRIDE = 1_009  # a prime that separates the hubs of different relations
OVERSAMPLING_FACTORS = (1.3, 1.3 * 3, 1.3 * 3 * 3)


@dataclass(frozen=True)
class TripleGenerator:
    """`group_offsets` is (relation_count, 3): the lattice offset from a head's group to its tail's, by relation."""

    rng: np.random.Generator
    entity_count: int
    group_offsets: np.ndarray

    @property
    def relation_count(self) -> int:
        return len(self.group_offsets)

    def generate_triples(self, head_range: range, triple_count: int) -> np.ndarray:
        """Return (triple_count, 3) distinct triples. The first rows contain each head in `head_range` once."""
        for oversampling_factor in OVERSAMPLING_FACTORS:
            sample_count = int(triple_count * oversampling_factor)
            heads = self.rng.integers(head_range.start, head_range.stop, size=sample_count)
            heads[: len(head_range)] = np.arange(head_range.start, head_range.stop)
            relations = self._sample_zipf(self.relation_count, sample_count)
            tails = self._sample_tails(heads, relations)

            keys = ((heads - head_range.start) * self.relation_count + relations) * self.entity_count + tails
            _, first_indices = np.unique(keys, return_index=True)
            if len(first_indices) >= triple_count:
                indices = np.sort(first_indices)[:triple_count]
                return np.stack([heads[indices], relations[indices], tails[indices]], axis=1)
        raise SystemExit(
            f"cannot generate {triple_count:,} distinct triples from {self.entity_count:,} entities and "
            f"{self.relation_count:,} relations: decrease --triples, or increase --entities or --relations"
        )

    def _sample_tails(self, heads: np.ndarray, relations: np.ndarray) -> np.ndarray:
        side_length = max(2, round((self.entity_count / ENTITIES_PER_GROUP) ** (1 / 3)))
        lattice_shape = (side_length, side_length, side_length)
        group_count = side_length**3

        head_groups = heads % group_count
        head_coordinates = np.stack(np.unravel_index(head_groups, lattice_shape), axis=1)
        tail_coordinates = np.clip(head_coordinates + self.group_offsets[relations], 0, side_length - 1)
        tail_groups = np.ravel_multi_index(tuple(tail_coordinates.T), lattice_shape)
        member_indices = self._sample_zipf(self.entity_count // group_count, len(heads))
        group_members = tail_groups + group_count * member_indices

        is_attribute = relations % ATTRIBUTE_RELATION_INTERVAL == 1
        hub_counts = 2 + relations // ATTRIBUTE_RELATION_INTERVAL
        hub_indices = head_groups * hub_counts // group_count
        hubs = (relations * HUB_ID_STRIDE + hub_indices) % self.entity_count
        return np.where(is_attribute, hubs, group_members)

    def _sample_zipf(self, bound: int, sample_count: int) -> np.ndarray:
        """Sample from range(bound), with the probability of k approximately proportional to 1 / (k + 1)."""
        log_uniform = np.exp(self.rng.random(sample_count) * np.log(bound + 1))
        return np.minimum(log_uniform.astype(np.int64) - 1, bound - 1)


class SplitWriter:
    """Writes one TSV file per split. The name of entity i ends in `entity_labels[i]`, which hides its group."""

    def __init__(self, output_directory: Path, entity_labels: np.ndarray, padding_length: int) -> None:
        self._paths = {split: output_directory / f"{split}.tsv" for split in FB5M_SPLIT_SIZES}
        self._entity_labels = entity_labels
        self._padding = "x" * padding_length
        output_directory.mkdir(parents=True, exist_ok=True)
        for path in self._paths.values():
            path.write_bytes(b"")

    def append_triples(self, split: str, triples: np.ndarray) -> None:
        heads, relations, tails = triples.T
        columns = {
            "head": self._format_names("/m/0", self._entity_labels[heads]),
            "relation": self._format_names("/relation/", relations),
            "tail": self._format_names("/m/0", self._entity_labels[tails]),
        }
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
        with self._paths[split].open("ab") as file:
            pyarrow.csv.write_csv(pa.table(columns), file, options)

    def _format_names(self, prefix: str, ids: np.ndarray) -> pa.Array:
        return pc.binary_join_element_wise(self._padding + prefix, pa.array(ids).cast(pa.string()), "")


def write_lattice_triples(generator: TripleGenerator, writer: SplitWriter, split_sizes: dict[str, int]) -> None:
    entity_count = generator.entity_count
    for start in range(0, entity_count, HEADS_PER_BATCH):
        stop = min(start + HEADS_PER_BATCH, entity_count)
        batch_sizes = [size * stop // entity_count - size * start // entity_count for size in split_sizes.values()]
        triples = generator.generate_triples(range(start, stop), sum(batch_sizes))
        triples_by_split = np.split(triples, np.cumsum(batch_sizes)[:-1])
        for split, split_triples in zip(split_sizes, triples_by_split, strict=True):
            writer.append_triples(split, generator.rng.permutation(split_triples))


def write_hub_triples(generator: TripleGenerator, writer: SplitWriter, hub_sizes: dict[str, int]) -> None:
    """Link distinct heads to entity 0 with one additional relation."""
    shuffled_entities = generator.rng.permutation(generator.entity_count)
    offset = 0
    for split, size in hub_sizes.items():
        heads = shuffled_entities[offset : offset + size]
        relations = np.full_like(heads, generator.relation_count)
        writer.append_triples(split, np.stack([heads, relations, np.zeros_like(heads)], axis=1))
        offset += size


def compute_split_sizes(train_size: int, scale: float) -> dict[str, int]:
    """The valid and test splits are proportional to the train split, up to their sizes in FB5M."""
    held_out_scale = min(scale * train_size / FB5M_SPLIT_SIZES["train"], 1)
    return {
        "train": int(train_size * scale),
        "valid": int(FB5M_SPLIT_SIZES["valid"] * held_out_scale),
        "test": int(FB5M_SPLIT_SIZES["test"] * held_out_scale),
    }


def build_parser() -> argparse.ArgumentParser:
    parser = create_parser(__doc__)
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies --entities and --triples")
    parser.add_argument("--entities", type=int, default=FB5M_ENTITY_COUNT, help="number of entities")
    parser.add_argument("--relations", type=int, default=FB5M_RELATION_COUNT, help="number of relations")
    parser.add_argument("--triples", type=int, default=FB5M_SPLIT_SIZES["train"], help="number of training triples")
    parser.add_argument(
        "--hub", type=int, default=0, help="number of extra training triples that share a tail and an extra relation"
    )
    parser.add_argument("--padding", type=int, default=0, help="number of characters to prepend to every name")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = build_parser()
    args = parser.parse_args(arguments)
    entity_count = int(args.entities * args.scale)
    split_sizes = compute_split_sizes(args.triples, args.scale)
    train_size = split_sizes["train"]
    if args.relations < 1:
        parser.error(f"--relations must be at least 1, got {args.relations}")
    if not MIN_ENTITY_COUNT <= entity_count <= train_size:
        parser.error(
            f"after scaling, --entities must be between {MIN_ENTITY_COUNT} and --triples ({train_size}), "
            f"got {entity_count}"
        )
    hub_sizes = {split: args.hub * size // train_size for split, size in split_sizes.items()}
    hub_head_count = sum(hub_sizes.values())
    if hub_head_count > entity_count:
        parser.error(f"--hub {args.hub} needs {hub_head_count} distinct heads, but there are {entity_count} entities")

    rng = np.random.default_rng(args.seed)
    has_offset = np.arange(args.relations) % 3 == 2
    group_offsets = rng.integers(-1, 2, (args.relations, 3)) * has_offset[:, None]
    generator = TripleGenerator(rng, entity_count, group_offsets)
    writer = SplitWriter(args.output_directory, rng.permutation(entity_count), args.padding)
    write_lattice_triples(generator, writer, split_sizes)
    if args.hub:
        write_hub_triples(generator, writer, hub_sizes)
    summary = ", ".join(f"{split} {size + hub_sizes[split]:,}" for split, size in split_sizes.items())
    print(f"{entity_count:,} entities; {summary}")


if __name__ == "__main__":
    main()
