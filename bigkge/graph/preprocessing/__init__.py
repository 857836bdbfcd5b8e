"""The stages that build a dataset from batches of named triples, in bounded memory."""
