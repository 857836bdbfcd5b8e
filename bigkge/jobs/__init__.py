"""One module for each end-to-end job that writes a directory: train, fit, tune, extend and extract."""
