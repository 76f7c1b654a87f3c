"""Fits of models that differ only in their number of components, which start one another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import jax
import numpy as np

from jaxem.core.capabilities import SupportsEmbedding, SupportsNesting, require_capability, supports
from jaxem.core.model import Model
from jaxem.core.params import Params
from jaxem.core.status import has_usable_estimate
from jaxem.fitting.driver import fit_datasets
from jaxem.fitting.options import FitOptions
from jaxem.fitting.search import SAME_MAXIMUM_TOLERANCE
from jaxem.fitting.starts import Neighbor
from jaxem.inputs.batch import Batch
from jaxem.inputs.batch_view import BatchView
from jaxem.inputs.parameters import flatten_fields
from jaxem.inputs.transfers import download
from jaxem.results.fit_result import Fit, is_same_model
from jaxem.runtime.compilation import Kernel

_EMBEDDING_ADVICE = (
    "No start reached a maximum above that of the model with fewer components, so this is that "
    "fit with one component divided into identical parts. Use the smaller model."
)


def fit_candidates(
    candidates: Sequence[tuple[Model, FitOptions]], batches: Sequence[Batch]
) -> list[Fit]:
    """Fit each candidate, and then improve each fit from those with k ± 1 components."""
    fits = [fit_datasets(x, batch, y) for (x, y), batch in zip(candidates, batches, strict=True)]
    # A checkpoint holds the first fit of its candidate.
    options = [replace(x, checkpoint=None) for _, x in candidates]
    for nested_set in _find_nested_sets(fits, options, batches):
        pairs = [(i, j) for (k, i), (next_k, j) in pairwise(nested_set) if next_k == k + 1]
        for source, target in [*(pair[::-1] for pair in pairs[::-1]), *pairs]:
            if (1, target) not in nested_set:  # one component has no other starts
                arguments = fits[source], batches[target], options[target]
                fits[target] = _start_from_neighbor(fits[target], *arguments)
        for (_, i), (_, j) in pairwise(nested_set):
            fits[j] = _embed_better_fits(fits[j], fits[i], batches[j], options[j])
    return fits


def _find_nested_sets(
    fits: Sequence[Fit], options: Sequence[FitOptions], batches: Sequence[Batch]
) -> Iterator[list[tuple[int, int]]]:
    """Yield the ascending (component count, index) pairs of each set of nested default searches."""
    nested_sets: list[tuple[Model, dict[int, int]]] = []
    for index, (fit, x, batch) in enumerate(zip(fits, options, batches, strict=True)):
        is_default = x.restarts is None and not x.init and x.tol > 0 and x.max_steps > 0
        if is_default and supports(fit.model, SupportsNesting) and "labels" not in batch.arrays:
            base, k = fit.model.get_nesting()
            if not any(is_same_model(base, other) for other, _ in nested_sets):
                nested_sets.append((base, {}))
            next(y for other, y in nested_sets if is_same_model(base, other)).setdefault(k, index)
    return (sorted(indices.items()) for _, indices in nested_sets)


def _start_from_neighbor(fits: Fit, source: Fit, batch: Batch, options: FitOptions) -> Fit:
    points = (flatten_fields(x.layout, x.params.as_dict()) for x in (source, fits))
    neighbor = Neighbor(source.model, source.layout, *points)
    new_fits = fit_datasets(fits.model, batch, replace(options, prior=None), neighbor=neighbor)
    # The earlier fit is one of the starts, so a result at any other maximum has outranked it.
    is_replaced = ~(abs(new_fits.objective - fits.objective) < SAME_MAXIMUM_TOLERANCE)
    is_replaced = (is_replaced | ~has_usable_estimate(fits.status)) & new_fits.converged
    result = fits.updated(is_replaced, new_fits[is_replaced])
    return replace(result, n_starts=fits.n_starts + np.maximum(new_fits.n_starts - 1, 0))


def _embed_better_fits(fits: Fit, smaller: Fit, batch: Batch, options: FitOptions) -> Fit:
    """Replace each fit that is below that of the `smaller` model by the latter's equivalent."""
    is_lower = fits.log_likelihood < smaller.log_likelihood - 1e-12 * abs(smaller.log_likelihood)
    is_lower &= has_usable_estimate(fits.status) & has_usable_estimate(smaller.status)
    if fits.model.prior is not None or not len(indices := np.flatnonzero(is_lower)):
        return fits
    old_fits = fits[indices]
    init = download(_embed_fits(fits.model, smaller.model, smaller[indices].params))
    # The run takes no step, because leaving this stationary point can end at a spurious maximum.
    view = BatchView.select(batch, indices)
    new_fits = fit_datasets(fits.model, view, replace(options, init=init, max_steps=0))
    is_converged = old_fits.converged & (new_fits.objective < old_fits.objective + options.tol)
    new_fits = replace(
        new_fits,
        status=np.where(is_converged, old_fits.status, new_fits.status),
        message=np.where(is_converged, old_fits.message, _EMBEDDING_ADVICE),
        n_starts=old_fits.n_starts + 1,
    )
    return fits.updated(indices, new_fits)


@Kernel
def _embed_fits(model: Model, source: Model, params: Params) -> Params:
    embed = require_capability(model, SupportsEmbedding).embed_fit
    return jax.vmap(lambda x: embed(source, x))(params)
