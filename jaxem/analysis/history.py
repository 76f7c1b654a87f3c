"""Quantities computed from the history of a fit: the parts of each gain, and the observed rate."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxem.analysis.data_check import pair_with_fitted_data
from jaxem.analysis.fitted_batch import require_fit
from jaxem.core.data import Data, DataLike
from jaxem.core.functions import Gains, compute_gains
from jaxem.core.history import History
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.core.problem import DatasetProblem
from jaxem.inputs.parameters import flatten_fields
from jaxem.inputs.transfers import download
from jaxem.inputs.tree_utils import index_tree
from jaxem.inputs.validation import has_issue
from jaxem.results.batchable import ScalarOrArray
from jaxem.results.fit_result import Fit
from jaxem.runtime.compilation import Kernel, use_float64
from jaxem.runtime.tiles import round_up_to_power, vmap_tile


class ObservedRate(NamedTuple):
    """How the last steps of a run converged. In a batch, each field is (datasets,).

    A field is NaN if the run was too short to estimate it.

    Attributes:
        rate: the ratio of the lengths of the last two steps that exceed the rounding error.
        exponent: `a`, if the error decreased as ``t ** -a``. It is NaN for linear convergence.
    """

    rate: ScalarOrArray
    exponent: ScalarOrArray


def require_history(fit: Fit) -> History:
    """Return the history of `fit`, or raise ValueError if it has none."""
    require_fit(fit)
    if fit.history is None:
        raise ValueError("fit has no history. Fit with history=True.")
    return fit.history


def _flatten_history(fit: Fit) -> np.ndarray:
    """Return the (datasets, steps + 1, size) flat parameters of the history."""
    history = require_history(fit)
    points = flatten_fields(fit.layout, history.params.as_dict())
    return points.reshape(np.size(fit.status), -1, fit.layout.size)


@Kernel
def _compute_tile_gains(model: Model, layout: Layout, tile: Data, paths: Array) -> Gains:
    def compute_path_gains(data: Data, path: Array) -> Gains:
        problem = DatasetProblem.from_original(model, data, layout)
        return jax.lax.map(lambda pair: compute_gains(problem, *pair), (path[1:], path[:-1]))

    return vmap_tile(compute_path_gains, model, layout, tile, paths)


@use_float64
def gains(fit: Fit, data: DataLike) -> Gains:
    """Split the gain in log-likelihood of each step of a fit into (3.21) and (3.22).

    A plain EM step makes neither part negative (Dempster, Laird and Rubin, 1977). An accelerated
    step can lower Q, but (3.22) and the total remain nonnegative.

    Args:
        fit: one fit or a batch, fitted with ``history=True``.
        data: the data that were fitted: (rows, columns), or (datasets, rows, columns) for a batch,
            or any other form that `fit` or `fit_batch` accepts.

    Returns:
        `Gains` whose fields are (steps,). For a batch they are (datasets, steps), with NaN after
        each fit's last step.
    """
    paths, fitted = _flatten_history(fit), pair_with_fitted_data(fit, data)
    paths = np.broadcast_to(paths, (len(fitted.batch), *paths.shape[1:]))
    step_count = paths.shape[1] - 1
    padded_count = round_up_to_power(max(step_count, 16), 2)  # to limit the number of compilations
    padding = [(0, 0), (0, padded_count - step_count), (0, 0)]

    def process_tile(indices: np.ndarray, tile: Data) -> Gains:
        padded_paths = np.pad(paths[indices], padding, "edge")
        result = download(_compute_tile_gains(fit.model, fit.layout, tile, padded_paths))
        is_valid = np.isfinite(paths[indices, 1:, 0]) & ~has_issue(fitted.issues[indices, None])
        return jax.tree.map(lambda x: np.where(is_valid, x[:, :step_count], np.nan), result)

    results = fitted.map_tiles(process_tile)
    fitted.warn_if_invalid()
    return results if fit.batched else index_tree(results, 0)


def observed_rate(fit: Fit) -> ObservedRate:
    """Estimate the rate of convergence from the steps that plain EM took.

    Compare the result with ``convergence(fit, data).rate``, which (3.24) predicts.

    Args:
        fit: one fit or a batch, fitted with ``history=True`` and ``accelerator=None``. A smaller
            `tol` gives a more accurate estimate.

    Returns:
        An `ObservedRate` of scalars, or of (datasets,) arrays for a batch.
    """
    paths = _flatten_history(fit)
    if fit.accelerator is not None:
        raise ValueError(
            "fit was accelerated, so its steps do not have the rate of plain EM. "
            "Fit with accelerator=None."
        )
    with np.errstate(all="ignore"):
        scale = np.fmax.reduce(abs(paths), axis=1, keepdims=True)
        lengths = np.linalg.norm(np.diff(paths, axis=1) / np.where(scale > 0, scale, 1), axis=-1)
        exceeds_rounding = lengths > np.finfo(np.dtype(fit.dtype).name).eps ** 0.7
        last = np.logical_and.accumulate(exceeds_rounding, axis=1).sum(1)
        # Column t belongs to step t, and steps are numbered from 1.
        log_lengths = np.log(np.pad(lengths, [(0, 0), (1, 0)], constant_values=np.nan))

        def get_log_length(steps: np.ndarray) -> np.ndarray:
            return log_lengths[np.arange(len(log_lengths)), np.maximum(steps, 0)]

        def compute_decay_exponent(start: np.ndarray, end: np.ndarray) -> np.ndarray:
            return (get_log_length(start) - get_log_length(end)) / np.log(end / start)

        rate = np.exp(get_log_length(last) - get_log_length(last - 1))
        # If the first step reaches the fixed point, the second has length 0.
        rate = np.where((last == 1) & (fit.n_steps > 1), 0, rate)
        # On log-log axes a power law is a straight line, and linear convergence becomes steeper.
        middle = np.round(last / 2**0.5).astype(int)
        early, late = (
            compute_decay_exponent(last // 2, middle),
            compute_decay_exponent(middle, last),
        )
        is_sublinear = (last >= 32) & (late > 1) & (late < 5) & (abs(late / early - 1) < 0.15)
    result = ObservedRate(rate, np.where(is_sublinear, late - 1, np.nan))
    return result if fit.batched else index_tree(result, 0)
