"""Training: the default config, sampling, the steps, validation, checkpoints, and the loop that runs them."""
