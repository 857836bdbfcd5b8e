"""Two small training configs, by their public setting names. Tests share them, so that few kernels are compiled."""

SOFTMAX_SETTINGS = {
    "model": "transh",
    "distance": "l2",
    "dim": 20,
    "loss": "softmax",
    "sampling": "unif",
    "optimizer": "adagrad",
    "rate": 0.1,
    "initial_norm": 0.01,
    "unit_entities": False,
    "temperature": 4.0,
    "chunk": 16,
    "negatives": 32,
}
MARGIN_SETTINGS = {
    "model": "transe",
    "distance": "l1",
    "dim": 20,
    "loss": "margin",
    "sampling": "bern",
    "optimizer": "sgd",
    "rate": 0.03,
    "initial_norm": 1.0,
    "unit_entities": True,
    "margin": 4.0,
    "penalty": 0.0,
    "batch": 1,
}
SETTINGS_BY_LOSS = {"softmax": SOFTMAX_SETTINGS, "margin": MARGIN_SETTINGS}


def format_flags(settings):
    """Return the command-line arguments that give `settings`."""
    arguments = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            arguments += [f"--{flag}", str(value)]
    return arguments
