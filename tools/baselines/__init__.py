"""Runners for other trainers, so that a benchmark can compare them with bigkge on one machine.

Each module has a `train_transe` function that returns a `BaselineResult`. If the trainer reads entity names, the module
also has `measure_import_seconds`, which times reading the three splits. Both functions take:

- `installation`: the directory in which the trainer is built or installed;
- `source`: a directory of train, valid and test `.tsv` or `.tsv.gz` files;
- `work_directory`: a directory that caches the converted inputs between calls.

`dglke` and `biggraph` also have `train_bilinear`, which trains "complex" or "distmult" at a given size, and
`train_published_complex`, which trains and ranks with the settings that the project publishes for FB15k.
"""
