"""The sample of rows from which a long dataset takes its units and its starts."""

from dataclasses import replace

import numpy as np

from jaxem.core.data import Data
from jaxem.core.types import NumpyOrJaxArray
from jaxem.inputs.array_function import get_namespace
from jaxem.inputs.tree_utils import index_tree

MAX_UNSAMPLED_ROWS = 2**16
SAMPLE_ROWS = 2**15


@np.errstate(all="ignore")  # an invalid dataset is sampled too, but never fitted
def draw_sample(data: Data, chunk_rows: int) -> Data:
    """Return a sample stratified by cumulative weight, and the extreme rows at a tiny weight.

    It reads `chunk_rows` rows at a time. The result depends neither on that nor on any padding.
    """
    xp, weights = get_namespace(data), data.weights.reshape(-1, chunk_rows)
    edges = xp.append(0.0, xp.cumsum(weights.sum(1)))
    stratum_weight = edges[-1] / SAMPLE_ROWS
    jitter = np.random.default_rng(0).random(SAMPLE_ROWS)
    targets = (np.arange(SAMPLE_ROWS) + jitter) * stratum_weight
    sampled_rows, candidate_rows = xp.zeros(SAMPLE_ROWS, int), []
    for i, start in enumerate(range(0, weights.size, chunk_rows)):
        rows = xp.searchsorted(xp.cumsum(weights[i]), targets - edges[i], side="right")
        rows = start + xp.minimum(rows.astype(int), chunk_rows - 1)
        sampled_rows = xp.where(targets >= edges[i], rows, sampled_rows)
        chunk = index_tree(data, np.s_[start : start + chunk_rows])
        candidate_rows.append(start + _find_extreme_rows(chunk))
    candidates = xp.concatenate(candidate_rows)
    extreme_rows = candidates[_find_extreme_rows(index_tree(data, candidates))]
    sample = index_tree(data, xp.concatenate([sampled_rows, extreme_rows]))
    is_sampled = np.arange(len(sample.weights)) < SAMPLE_ROWS
    sample_weights = xp.where(is_sampled, stratum_weight, 1e-9 * stratum_weight)
    return replace(sample, weights=xp.where(sample.weights > 0, sample_weights, 0))


def _find_extreme_rows(data: Data) -> NumpyOrJaxArray:
    """Return the rows of positive weight that hold each column's minimum and maximum."""
    xp, columns = get_namespace(data), data.values.T.copy()  # contiguous, for the reductions
    is_used = (data.weights > 0)[None] & (columns == columns)
    minima = xp.where(is_used, columns, np.inf).argmin(1)
    return xp.append(minima, xp.where(is_used, columns, -np.inf).argmax(1))
