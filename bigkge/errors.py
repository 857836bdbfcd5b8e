"""The errors that a command reports in one line, without a traceback."""


class InputError(ValueError):
    """The user's files, flags or arguments cannot be used. The message names the cause."""


class CorruptDataError(InputError):
    """A stored dataset, checkpoint or export fails its integrity checks."""


class EmptySplitError(InputError):
    """A split of a source has no usable triple. `dropped_counts` maps each reason to its number of dropped rows."""

    def __init__(self, split_description: str, dropped_counts: dict[str, int]) -> None:
        details = "".join(f"; {count:,} {reason}" for reason, count in dropped_counts.items())
        super().__init__(f"{split_description} holds no triples to use{details}")
        self.dropped_counts = dropped_counts


class QueryError(InputError):
    """One query of a batch cannot be answered. The message starts with the query's number."""


class DivergedError(InputError):
    """The embeddings contain NaN, or values too large to score."""

    def __init__(self) -> None:
        super().__init__("the model contains NaN or overflowing values: its training diverged, so lower --rate")


class PeerLostError(ConnectionError):
    """Another rank has failed. One rank on each host has already printed the message."""


class JobInterrupted(KeyboardInterrupt):
    """A signal or a stop file ended the job without loss of work. Like Ctrl-C, it bypasses `except Exception`."""
