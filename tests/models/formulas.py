"""Each model's score of one triple in plain Python, from parameters named as in an export."""

import cmath
from math import sqrt, tanh


def dot(left, right):
    return sum(left_value * right_value for left_value, right_value in zip(left, right, strict=True))


def matvec(matrix, vector):
    return [dot(row, vector) for row in matrix]


def add_vectors(*vectors):
    return [sum(values) for values in zip(*vectors, strict=True)]


def scale_vector(vector, factor):
    return [value * factor for value in vector]


def compute_distance(distance_name, left, right):
    residual = add_vectors(left, scale_vector(right, -1))
    distances = {
        "l1": sum(map(abs, residual)),
        "l2": sqrt(dot(residual, residual)),
        "squared_l2": dot(residual, residual),
    }
    return distances[distance_name]


def score_transh(distance_name, head, tail, translation, normal):
    def project_entity(entity):
        return add_vectors(entity, scale_vector(normal, -dot(normal, entity)))

    return score_transe(distance_name, project_entity(head), project_entity(tail), translation)


def score_transe(distance_name, head, tail, translation):
    return -compute_distance(distance_name, add_vectors(head, translation), tail)


def to_complex(vector):
    half = len(vector) // 2
    return [complex(real, imag) for real, imag in zip(vector[:half], vector[half:], strict=True)]


def score_complex(distance_name, head, tail, embedding):
    coordinates = zip(to_complex(head), to_complex(embedding), to_complex(tail), strict=True)
    return sum(h * r * t.conjugate() for h, r, t in coordinates).real


def score_distmult(distance_name, head, tail, embedding):
    return sum(h * r * t for h, r, t in zip(head, embedding, tail, strict=True))


def score_rotate(distance_name, head, tail, phase):
    coordinates = zip(to_complex(head), phase, to_complex(tail), strict=True)
    moduli = [abs(h * cmath.exp(1j * angle) - t) for h, angle, t in coordinates]
    return -compute_distance(distance_name, moduli, [0] * len(moduli))


def score_pairre(distance_name, head_entity, tail_entity, head, tail):
    scaled_head = [value * scale for value, scale in zip(head_entity, head, strict=True)]
    scaled_tail = [value * scale for value, scale in zip(tail_entity, tail, strict=True)]
    return -compute_distance(distance_name, scaled_head, scaled_tail)


def score_unstructured(distance_name, head, tail):
    return -compute_distance(distance_name, head, tail)


def score_structured_embeddings(distance_name, head, tail, left, right):
    return -compute_distance(distance_name, matvec(left, head), matvec(right, tail))


def score_rescal(distance_name, head, tail, matrix):
    return dot(head, matvec(matrix, tail))


def score_network(distance_name, head, tail, left, right, bias, output, tensor=None):
    preactivation = add_vectors(matvec(left, head), matvec(right, tail), bias)
    if tensor:
        preactivation = add_vectors(preactivation, [dot(head, matvec(matrix, tail)) for matrix in tensor])
    return dot(output, [tanh(value) for value in preactivation])


def score_hadamard(distance_name, head, tail, embedding, left, left_mixing, bias_left, right, right_mixing, bias_right):
    def compute_features(entity, matrix, mixing, bias):
        return [dot(matrix[i], entity) * dot(mixing[i], embedding) + bias[i] for i in range(len(entity))]

    head_features = compute_features(head, left, left_mixing, bias_left)
    tail_features = compute_features(tail, right, right_mixing, bias_right)
    return dot(head_features, tail_features)


def score_sme_linear(
    distance_name, head, tail, embedding, left, left_mixing, bias_left, right, right_mixing, bias_right
):
    head_features = add_vectors(matvec(left, head), matvec(left_mixing, embedding), bias_left)
    tail_features = add_vectors(matvec(right, tail), matvec(right_mixing, embedding), bias_right)
    return dot(head_features, tail_features)


def score_sme_bilinear(distance_name, head, tail, embedding, left, bias_left, right, bias_right):
    def compute_features(entity, layers, bias):
        terms = [scale_vector(matvec(layer, entity), weight) for layer, weight in zip(layers, embedding, strict=True)]
        return add_vectors(bias, *terms)

    return dot(compute_features(head, left, bias_left), compute_features(tail, right, bias_right))


def score_lfm(distance_name, head, tail, mix, left, right, bias_head, bias_tail, prior_head, prior_tail):
    def bilinear(left_vector, right_vector):
        total = 0
        for weight, left_factor, right_factor in zip(mix, left, right, strict=True):
            norm_product = sqrt(dot(left_factor, left_factor) * dot(right_factor, right_factor))
            total += weight * dot(left_vector, left_factor) * dot(right_factor, right_vector) / norm_product
        return total

    bigram_terms = bilinear(head, bias_tail) + bilinear(bias_head, tail)
    return bilinear(prior_head, prior_tail) + bigram_terms + bilinear(head, tail)


FORMULAS = {
    "transh": score_transh,
    "transe": score_transe,
    "complex": score_complex,
    "distmult": score_distmult,
    "rotate": score_rotate,
    "pairre": score_pairre,
    "unstructured": score_unstructured,
    "se": score_structured_embeddings,
    "rescal": score_rescal,
    "single-layer": score_network,
    "ntn": score_network,
    "hadamard": score_hadamard,
    "sme-linear": score_sme_linear,
    "sme-bilinear": score_sme_bilinear,
    "lfm": score_lfm,
}


def score_from_export(export, head_id, relation_id, tail_id, direction=None):
    """`export` is an export opened with xarray. Without `direction`, this is the mean of both directions' scores."""
    if direction is None:
        return sum(score_from_export(export, head_id, relation_id, tail_id, sign) for sign in (1, -1)) / 2
    uses_inverse = direction < 0 and export.attrs["recipe"]["reciprocal"]
    parameters = {}
    for name in export.data_vars:
        if name.startswith("relation_") and not name.startswith(("relation_count", "relation_inverse_")):
            parameter_name = name.removeprefix("relation_")
            array = export[name]
            if "relation" in array.dims:
                array = export[f"relation_inverse_{parameter_name}" if uses_inverse else name][relation_id]
            parameters[parameter_name] = array.values.tolist()
    entity_ids = (tail_id, head_id) if uses_inverse else (head_id, tail_id)
    head, tail = (export["entity_embedding"].values[entity_id].tolist() for entity_id in entity_ids)
    return FORMULAS[export.attrs["model"]](export.attrs["distance"], head, tail, **parameters)
