"""How many triples a GPU step may train concurrently, with gradients that are computed from the same rows."""

# The minimum number of entities for each concurrent triple.
MARGIN_ENTITIES_PER_TRIPLE = 16  # concurrent updates of one row are not summed, so they must be rare
TRANSLATION_ENTITIES_PER_TRIPLE = 2  # of the translation models under row-wise Adagrad
GENERAL_ENTITIES_PER_TRIPLE = 64  # of all other configs
WARMUP_FACTOR = 4  # concurrent triples / sqrt(triples trained)


def count_concurrent_chunks(triples_trained: int, chunk_size: int, max_chunk_count: int) -> int:
    """A frequent relation tolerates the sum of many gradients only as Adagrad's step size decays."""
    warmup_chunk_count = int(WARMUP_FACTOR * triples_trained**0.5 / chunk_size)
    return max(1, min(max_chunk_count, warmup_chunk_count))
