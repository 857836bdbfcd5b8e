"""Measure how much of the MRR that random triples cost is recovered by giving them a low weight.

    python -m tools.weight_experiment SOURCE [--noise-fraction 0.3] [--noise-weight 0.05] [hyperparameter flags]

It trains on SOURCE, on SOURCE with the random triples, and on the same with weights, and prints each filtered test MRR.
"""

import json
import random
from pathlib import Path

import pyarrow as pa

import bigkge
from bigkge.cli.arguments import add_config_flags, add_hardware_flags, get_config_flags
from tools.arguments import create_parser
from tools.tsv_files import SPLITS, NamedTriple, read_split


def generate_noise(splits: dict[str, list[NamedTriple]], triple_count: int) -> list[NamedTriple]:
    """Return distinct triples that no split has, uniform over the entities and relations of train."""
    entities = sorted({name for triple in splits["train"] for name in (triple.head, triple.tail)})
    relations = sorted({triple.relation for triple in splits["train"]})
    known_triples = set().union(*splits.values())
    generator = random.Random(0)
    noise: set[NamedTriple] = set()
    while len(noise) < triple_count:
        triple = NamedTriple(generator.choice(entities), generator.choice(relations), generator.choice(entities))
        if triple not in known_triples:
            noise.add(triple)
    return sorted(noise)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--noise-fraction", type=float, default=0.3, help="random triples for each training triple")
    parser.add_argument("--noise-weight", type=float, default=0.05)
    add_hardware_flags(parser)
    add_config_flags(parser)
    args = parser.parse_args()

    splits = {split: read_split(args.source, split) for split in SPLITS}
    clean = splits["train"]
    noise = generate_noise(splits, round(args.noise_fraction * len(clean)))
    noisy_table = pa.table(list(zip(*clean, *noise, strict=True)), NamedTriple._fields)
    weights = [1.0] * len(clean) + [args.noise_weight] * len(noise)
    train_by_variant = {
        "clean": clean,
        "noisy": noisy_table,
        "weighted": noisy_table.append_column("weight", [weights]),
    }

    mrr = {}
    for variant, train in train_by_variant.items():
        model = bigkge.fit(
            splits | {"train": train}, threads=args.threads, device=args.device, **get_config_flags(args)
        )
        assert model.metrics is not None
        mrr[variant] = model.metrics["filtered"]["mrr"]
    recovered_fraction = (mrr["weighted"] - mrr["noisy"]) / (mrr["clean"] - mrr["noisy"])
    print(json.dumps({"mrr": mrr, "recovered_fraction": recovered_fraction}))


if __name__ == "__main__":
    main()
