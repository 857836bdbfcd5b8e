"""The rankings of extracted facts: by the text, by the graph, and by their combinations."""

import numpy as np
import pyarrow as pa

from bigkge.extraction.graph_scorer import GraphEvidence

METHODS = ("text", "combined", "graph", "learned")


def rank_facts(
    facts: pa.Table, evidence: GraphEvidence, top_relation_count: int, probabilities: np.ndarray | None = None
) -> pa.Table:
    """Return the facts with their score and rank by each method, sorted by the learned rank, or else the combined.

    The combined score (Weston et al. 2013) is the text score, plus 1 if the model ranks the fact's relation among the
    top `top_relation_count` for its pair. A fact that the model cannot score keeps its text score, and in the graph
    ranking it follows all the facts that the model can score. `probabilities` are the learned scores.
    """
    text_scores = facts["text"].to_numpy()
    graph_scores = evidence.scores
    combined_scores = text_scores + (evidence.relation_ranks <= top_relation_count)
    is_covered = ~np.isnan(graph_scores)
    graph_ranks = np.empty(len(facts), np.int64)
    graph_ranks[is_covered] = _compute_ranks(graph_scores[is_covered])
    graph_ranks[~is_covered] = is_covered.sum() + _compute_ranks(text_scores[~is_covered])
    columns = {
        "head": facts["head"],
        "relation": facts["relation"],
        "tail": facts["tail"],
        "text": facts["text"],
        "graph": pa.array(graph_scores, mask=~is_covered),
        "combined": combined_scores,
        "text_rank": _compute_ranks(text_scores),
        "combined_rank": _compute_ranks(combined_scores),
        "graph_rank": graph_ranks,
    }
    sort_column = "combined_rank"
    if probabilities is not None:
        columns |= {"learned": probabilities, "learned_rank": _compute_ranks(probabilities)}
        sort_column = "learned_rank"
    return pa.table(columns).sort_by([(name, "ascending") for name in (sort_column, "head", "tail")])


def _compute_ranks(scores: np.ndarray) -> np.ndarray:
    """Return 1 + the number of higher scores, for each score."""
    return 1 + np.searchsorted(np.sort(-scores), -scores)
