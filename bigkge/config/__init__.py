"""Typed settings: the training config, read options, search spaces and input limits."""
