"""Link prediction and triple classification on held-out splits."""
