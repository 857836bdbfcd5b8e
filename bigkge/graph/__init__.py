"""The prepared dataset: building it from a source of triples, and reading it."""
