"""Calibrated probabilities of triples, and the search for the most probable missing ones."""
