"""Queries against a trained model, by entity and relation name."""
