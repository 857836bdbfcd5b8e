"""The zarr layout that checkpoints and exports share, and the run directory that contains them."""
