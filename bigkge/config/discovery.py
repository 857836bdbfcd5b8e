"""The default of `discover`, which its parser needs before any heavy import."""

DEFAULT_TOP = 10_000
