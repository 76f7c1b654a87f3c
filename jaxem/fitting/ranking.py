"""Ranking the restarts of each dataset, and converting finished runs to the data's own units."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core import hooks
from jaxem.core.capabilities import SupportsMisfit, require_capability
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.core.prior import compute_log_prior
from jaxem.core.status import DIVERGED, NEEDS_PRECISION, USABLE_STATUSES
from jaxem.core.types import NumpyOrJaxArray
from jaxem.core.units import Units
from jaxem.fitting.preprocessing import DatasetTotals
from jaxem.inputs.array_function import get_namespace
from jaxem.runtime.compilation import Kernel
from jaxem.runtime.tiles import vmap_tile

_TIE_TOLERANCE = 1e-3  # nats


class RunQuality(IntEnum):
    """A lower value outranks a higher one, whatever the likelihoods are."""

    REGULAR = 0
    SPURIOUS = 1  # see `SupportsSpuriousMaxima`
    FAILED = 2
    NOT_RUN = 3


class RunResults(NamedTuple):
    """Finished runs, in the data's own units."""

    point: NumpyOrJaxArray
    log_prior: NumpyOrJaxArray
    objective: NumpyOrJaxArray
    quality: NumpyOrJaxArray

    @classmethod
    def make_unstarted(cls, size: int) -> "RunResults":
        """Return the results of one run that has not started."""
        quality = np.array(RunQuality.NOT_RUN, np.int8)
        return cls(np.zeros(size), np.zeros(()), np.array(np.nan), quality)


def _classify_runs(status: Array, is_spurious: Array) -> Array:
    usable_quality = jnp.where(is_spurious, RunQuality.SPURIOUS.value, RunQuality.REGULAR.value)
    is_usable = jnp.isin(
        status, np.array([*USABLE_STATUSES, DIVERGED, NEEDS_PRECISION], status.dtype)
    )
    return jnp.where(is_usable, usable_quality, RunQuality.FAILED.value).astype(np.int8)


def select_best_restarts(
    quality: NumpyOrJaxArray,
    objective: NumpyOrJaxArray,
    is_converged: NumpyOrJaxArray,
    is_only_screened: NumpyOrJaxArray,
) -> NumpyOrJaxArray:
    """Return the index of each dataset's best restart, from (restarts, datasets) arrays.

    The best `RunQuality` wins, and then the highest objective. Objectives within 1e-3 nats are
    tied, so that neither rounding nor the units decide. A tie goes to a run that has converged to
    `tol`, then to one that has converged only to the screening tolerance, and then to the first.
    """
    xp, is_eligible = get_namespace(quality), quality == quality.min(0)[None]
    score = xp.where(is_eligible & ~xp.isnan(objective), objective, -np.inf)
    is_tied = is_eligible & (score >= score.max(0)[None] - _TIE_TOLERANCE)
    tie_priority = xp.where(is_only_screened, 2, xp.where(is_converged, 3, 1))
    return xp.where(is_tied, tie_priority, 0).argmax(0)


def _convert_to_original(
    model: Model, layout: Layout, points: Array, final_points: Array, units: Units, sort: bool
) -> tuple[Array, Array]:
    """Return `points` in the data's own units and the order of `final_points`, and log priors."""

    def convert_point(point: Array, final_point: Array, units: Units) -> tuple[Array, Array]:
        params = layout.unflatten(layout.project(point))
        log_prior = compute_log_prior(model, units.prior, params)
        if sort:
            params = hooks.sort_params(model, params, layout.unflatten(final_point))
        return layout.flatten(hooks.convert_params(model, params, units.inverse())), log_prior

    return jax.vmap(convert_point)(points, final_points, units)


def _evaluate_runs(
    model: Model,
    layout: Layout,
    points: Array,
    objective: Array,
    status: Array,
    units: Units,
    totals: DatasetTotals,
    sort: bool,
) -> RunResults:
    is_spurious = jax.vmap(hooks.is_spurious, (None, 0, 0))(
        model, layout.unflatten(points), jnp.asarray(totals.n_observations)
    )
    points, log_prior = _convert_to_original(model, layout, points, points, units, sort)
    quality = _classify_runs(status, is_spurious)
    return RunResults(points, log_prior, objective + totals.log_jacobian, quality)


@Kernel
def measure_misfits(model: Model, layout: Layout, tile: Data, points: Array) -> Array:
    """Return the `SupportsMisfit` statistics of (datasets, size) `points` in the working units."""
    measure = require_capability(model, SupportsMisfit).measure_misfit
    return vmap_tile(
        lambda data, x: measure(layout.unflatten(x), data), model, layout, tile, points
    )


convert_to_original = Kernel(_convert_to_original, "sort")
evaluate_runs = Kernel(_evaluate_runs, "sort")
