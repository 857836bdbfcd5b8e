"""The training config: every setting that determines what is learned."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from bigkge.errors import InputError

ConfigOverrides = dict[str, Any]  # some of a config's settings, by their public names
MAX_VALUE = 1e6

PositiveFloat = Annotated[float, Meta(gt=0, le=MAX_VALUE)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=MAX_VALUE)]
Fraction = Annotated[float, Meta(ge=0, le=1)]


class TrainingConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A field's public name, `field(name=...)` where it differs, is its flag and its key in TOML files and stored runs.

    The fields of the first release have no default. A field added since then has as its default the value that
    reproduces the behaviour of runs stored without it. The defaults for new runs are in `bigkge.training.defaults`.
    """

    model: Annotated[str, Meta(description="score function; auto selects one on the valid split")]
    distance: Annotated[
        Literal["l1", "l2", "squared_l2"], Meta(description="distance function of the models that have one")
    ]
    dim: Annotated[int, Meta(ge=1, le=8192, description="number of floats in an entity embedding")]
    slice_count: Annotated[
        int, Meta(ge=1, le=8192, description="number of hidden units of single-layer and ntn, or of factors of lfm")
    ] = field(name="slices")
    epochs: Annotated[int, Meta(ge=1, le=10**6, description="number of passes over the training triples")]
    seed: Annotated[
        int, Meta(ge=0, lt=1 << 62, description="random seed of the initial values, the triple order and the negatives")
    ]
    loss: Annotated[
        Literal["softmax", "full-softmax", "sigmoid", "margin"],
        Meta(description="loss function; softmax and sigmoid share sampled negatives, and full-softmax uses all"),
    ]
    sampling: Annotated[Literal["bern", "unif"], Meta(description="distribution of the corrupted side, head or tail")]
    optimizer: Annotated[
        Literal["adagrad", "elementwise-adagrad", "sgd"], Meta(description="optimizer; adagrad is row-wise")
    ]
    learning_rate: Annotated[PositiveFloat, Meta(description="learning rate")] = field(name="rate")
    patience: Annotated[
        int, Meta(ge=0, description="stop after this many validations without improvement; 0 exports the last epoch")
    ]
    initial_norm: Annotated[PositiveFloat, Meta(description="norm of the random initial embeddings")]
    unit_entities: Annotated[bool, Meta(description="constrain every entity embedding to norm 1")]
    negative_count: Annotated[
        int, Meta(ge=16, le=16384, multiple_of=16, description="number of negatives that a chunk shares")
    ] = field(name="negatives")
    chunk_size: Annotated[
        int, Meta(ge=1, le=4096, description="number of triples that share their negatives and one update")
    ] = field(name="chunk")
    temperature: Annotated[PositiveFloat, Meta(description="softmax and sigmoid: factor from scores to logits")]
    self_loop_weight: Annotated[
        NonNegativeFloat, Meta(description="weight of the self-loop (h, r, h) as a negative, unless r is symmetric")
    ] = field(name="loop_weight")
    margin: Annotated[PositiveFloat, Meta(description="margin and sigmoid losses: the margin, gamma")]
    penalty: Annotated[NonNegativeFloat, Meta(description="margin loss: the weight of the soft constraints, C")]
    epsilon: Annotated[float, Meta(ge=0, le=1, description="margin loss: tolerance of TransH's orthogonality")]
    batch_size: Annotated[
        int, Meta(ge=1, description="margin loss: number of triples in an update; the fused kernels need 1")
    ] = field(name="batch")
    reciprocal: Annotated[bool, Meta(description="give each relation separate parameters for predicting heads")] = False
    n3_weight: Annotated[NonNegativeFloat, Meta(description="weight of the N3 regularizer")] = field(
        name="n3", default=0.0
    )
    relation_weight: Annotated[NonNegativeFloat, Meta(description="weight of the relation prediction loss")] = 0.0
    degree_fraction: Annotated[
        Fraction,
        Meta(description="fraction of the negatives drawn by degree; above 0, the softmax is corrected for sampling"),
    ] = 0.0
    gradient_sample_count: Annotated[
        int,
        Meta(ge=0, le=16384, description="on the CPU, backpropagate to about this many negatives per triple; 0 is all"),
    ] = field(name="gradient_samples", default=0)
    decay_fraction: Annotated[
        Fraction, Meta(description="final fraction of training over which the learning rate falls linearly to 0")
    ] = 0.0
    identity_start: Annotated[
        bool, Meta(description="complex, distmult, rotate and pairre: start each relation near the identity")
    ] = False

    @property
    def has_elementwise_state(self) -> bool:
        return self.optimizer == "elementwise-adagrad"

    @property
    def corrects_sampling(self) -> bool:
        """Whether the log of each negative's expected number of draws is subtracted from its logit."""
        return self.loss == "softmax" and self.degree_fraction > 0

    def get_negative_sharing(self, entity_count: int) -> tuple[int, int]:
        """Return the number of triples that share negatives, and the number of negatives that they share."""
        if self.loss == "margin":
            return 1, 1
        return self.chunk_size, entity_count if self.loss == "full-softmax" else self.negative_count

    def to_dict(self) -> dict[str, Any]:
        """Return the settings by their public names, as runs and exports store them."""
        return msgspec.to_builtins(self)


SETTING_NAMES: tuple[str, ...] = TrainingConfig.__struct_encode_fields__


def create_config(settings: Mapping[str, Any]) -> TrainingConfig:
    """Create a config from validated settings, given by their public names."""
    return msgspec.convert(settings, TrainingConfig)


def load_stored_config(stored: Mapping[str, Any], origin: object) -> TrainingConfig:
    """Load the config of a run, checkpoint or export. Every reader of a stored config calls this.

    A setting that was added after `origin` was written takes the value that preserves the stored run's behaviour. An
    unknown setting is an error, since ignoring it would silently train or score another model.
    """
    unknown_names = [name for name in stored if name not in SETTING_NAMES]
    if unknown_names:
        raise InputError(
            f"{origin} has settings that this version of bigkge does not know "
            f"({', '.join(map(repr, unknown_names))}): upgrade bigkge"
        )
    try:
        return create_config(stored)
    except msgspec.ValidationError as error:
        raise InputError(f"{origin} has a config that this version of bigkge cannot use: {error}") from None
