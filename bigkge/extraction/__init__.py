"""Fact extraction: ranking the facts that a text states about pairs of entities, with a trained model."""
