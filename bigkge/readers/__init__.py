"""Readers of the input formats. Each produces batches of the records that a `RecordSchema` describes."""
