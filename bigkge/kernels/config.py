"""The compile-time settings of the kernels, on either device."""

from typing import NamedTuple

from bigkge.utils.partitioning import ceil_div

# Values of `KernelConfig.distance`.
L1 = 0
L2 = 1
SQUARED_L2 = 2
DOT = 3  # minus the dot product
COMPLEX_L1 = 4  # the sum of the moduli of a complex vector
DISTANCES = {"l1": L1, "l2": L2, "squared_l2": SQUARED_L2}

# Values of `KernelConfig.query_transform`: the query vector q, for an anchor a and a direction of 1 or -1.
NO_TRANSFORM = 0  # the caller supplies q
TRANSLATION = 1  # a + direction d
PROJECTED_TRANSLATION = 2  # a - (w.a) w + direction d
ELEMENTWISE_PRODUCT = 3  # a r
COMPLEX_PRODUCT = 4  # a r, or a conj(r)
ROTATION = 5  # a exp(i direction phase)
PAIRED_PRODUCT = 6  # a times the relation's first vector, or its second; the other one scales the candidate
TRANSLATION_TRANSFORMS = (TRANSLATION, PROJECTED_TRANSLATION)
TRILINEAR_TRANSFORMS = (ELEMENTWISE_PRODUCT, COMPLEX_PRODUCT)  # the score is linear in the relation too

# Values of `KernelConfig.candidate_transform`, besides NO_TRANSFORM: what a query's parameter c does to a candidate e.
PROJECTION = 1  # e - (c.e) c
SCALING = 2  # c e

# The term of a generalized matrix product, out[i, j] = sum over k of term(a, b), with a = left[i, k], b = right[k, j].
MULTIPLY = 0  # a b
ABS_DIFF = 1  # |a - b|
SIGN_GRAD = 2  # a sign(centers[i, j] - b), the gradient of ABS_DIFF

EPSILON = 1e-10  # the lower bound of divisors, as in Adagrad's update
FLOATS_PER_CACHE_LINE = 16


def get_padded_dim(dim: int) -> int:
    """Return the number of floats that a vector occupies: `dim` rounded up to cache lines. Padding is always zero."""
    return ceil_div(dim, FLOATS_PER_CACHE_LINE) * FLOATS_PER_CACHE_LINE


class KernelConfig(NamedTuple):
    """The constants for which a kernel is compiled."""

    dim: int
    padded_dim: int
    vectors_per_relation: int  # 1: the translation d. 2: d, then the unit normal w of the relation's hyperplane.
    distance: int
    use_adagrad: bool = False  # row-wise
    unit_entities: bool = False
    use_penalty: bool = False  # the soft constraints of the margin loss
    has_translation: bool = True  # otherwise d stays zero
    use_sigmoid_loss: bool = False  # otherwise the loss over shared negatives is the softmax cross-entropy

    # Only the comparator step reads the following.
    query_transform: int = NO_TRANSFORM
    candidate_transform: int = NO_TRANSFORM
    is_complex: bool = False  # an entity is dim / 2 real parts, followed by their imaginary parts
    use_elementwise_adagrad: bool = False
    use_n3: bool = False
    use_relation_prediction: bool = False
