"""Scores of triples and of all candidates for a query, which evaluation and inference share."""
