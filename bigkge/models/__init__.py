"""The score functions, defined in torch."""
