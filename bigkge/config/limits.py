"""The largest input that `prepare` accepts."""

MAX_LINE_BYTES = 1 << 24
MAX_ENTITY_COUNT = (1 << 31) - 1  # ids are int32
MAX_RELATION_COUNT = 1 << 20  # every rank holds the parameters of all relations
MAX_WEIGHT = 1e9  # Adagrad sums squared gradients in float32
