"""The value of `--candidates` that is not a file."""

OBSERVED_CANDIDATES = "observed"
