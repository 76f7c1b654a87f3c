"""The base classes of count families. Columns are independent, and missing cells are omitted."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from jaxem.core import hooks
from jaxem.core.data import Data
from jaxem.core.logarithms import xlogy
from jaxem.core.params import Params
from jaxem.core.prior import PseudoObservations, make_default_weak_prior
from jaxem.core.types import ValidationRule
from jaxem.families.cells import Cells
from jaxem.families.condensing import condense_to_distinct_rows
from jaxem.families.family import Family
from jaxem.families.numerics import smooth_assignments

ArrayT = TypeVar("ArrayT", np.ndarray, Array)


class CountFamily(Family):
    """A family of non-negative integers. A subclass defines `make_default_params` or `start`."""

    measure = "discrete"

    def make_default_params(self, data: Data) -> Params:
        """Return the parameters from which `start` takes one M step."""
        raise NotImplementedError(f"{type(self).__name__} does not define make_default_params().")

    def start(self, data: Data, groups: Array) -> Params:
        defaults = self.make_default_params(data)

        def fit_group(weights: Array) -> Params:
            return self.m_step(self.statistics(defaults, data, weights, None), defaults)

        return jax.vmap(fit_group)(smooth_assignments(groups))

    draw_missing = hooks.simulate_values

    @property
    def column_axes(self) -> Mapping[str, tuple[str | None, ...]]:
        return dict.fromkeys(self.Params.domains, ("values",))

    def condense(self, data: Data) -> Data | None:
        return condense_to_distinct_rows(data)

    def get_term_magnitude(self, data: Data) -> Array:
        return estimate_log_factorial_sum(Cells.from_data(data).x, data.weights)

    def check(self, data: Data) -> Iterable[ValidationRule]:
        is_observed = data.values == data.values
        yield is_observed & ~is_count(data.values), "counts must be non-negative integers"


class RateFeatures(NamedTuple):
    """The terms of a Poisson log-density that depend on no parameter."""

    cells: Cells  # (d, rows) counts
    exposure: Array  # (d, rows), with 0 for a missing cell
    constant: Array  # (rows,) sums of x log(exposure) - log(x!)


class RateFamily(CountFamily):
    """A family of event counts, whose mean is a rate multiplied by ``Data(exposure=...)``."""

    accepts = ("exposure",)

    def features(self, data: Data) -> RateFeatures:
        cells = Cells.from_data(data)
        exposure = cells.mask_missing(
            jnp.ones_like(cells.x) if data.exposure is None else data.exposure.T
        )
        constant = (xlogy(cells.x, exposure) - log_factorial(cells.x)).sum(0)
        return RateFeatures(cells._replace(x=jnp.maximum(cells.x, 0)), exposure, constant)

    def weak_prior(self, data: Data, k: int = 1) -> PseudoObservations:
        """Return one pseudo-observation with the mean exposure."""
        cells, exposure, _ = self.features(data)
        mean_exposure = exposure @ data.weights / cells.sum_observed_weights(data.weights)
        center = make_default_weak_prior(self, data).center
        return PseudoObservations.from_center(center, rate=mean_exposure)

    def get_clustering_points(self, data: Data) -> Array:
        """Return the square roots of the rates, which is the variance-stabilizing transform."""
        rates = data.values if data.exposure is None else data.values / data.exposure
        return impute_means(jnp.sqrt(abs(rates)).T, data.weights)

    def check_arrays(self, data: Data) -> Iterable[ValidationRule]:
        if data.exposure is not None:
            is_valid = (data.exposure > 0) & (data.exposure < np.inf)
            message = "exposure must be positive and finite. Set the count to NaN to omit it"
            yield (data.values == data.values) & ~is_valid, message


def is_count(x: ArrayT) -> ArrayT:
    """Return a mask of the entries that are non-negative integers."""
    return (x >= 0) & (x % 1 == 0)


def log_factorial(x: Array) -> Array:
    """Return log(x!). It is infinite where `x` is not a count, so that the row has density 0."""
    return jnp.where(is_count(x), gammaln(jnp.maximum(x, 0) + 1), jnp.inf)


def estimate_log_factorial_sum(counts: Array, weights: Array) -> Array:
    """Return the order of magnitude of the weighted sum of log(x!) over (d, rows) `counts`."""
    return (weights * (1 + (abs(counts) * jnp.log1p(abs(counts))).sum(0))).sum()


def sum_finite_terms(terms: Array, weights: Array) -> Array:
    """Return the weighted sum of (rows,) `terms`, omitting rows that are outside the support."""
    return (weights * jnp.where(jnp.isfinite(terms), terms, 0)).sum()


def impute_means(points: Array, weights: Array) -> Array:
    """Replace each NaN in (coordinates, rows) `points` by its coordinate's weighted mean."""
    is_observed = ~jnp.isnan(points)
    observed_weights = is_observed.astype(weights.dtype) @ weights
    means = jnp.where(is_observed, points, 0) @ weights / observed_weights
    return jnp.where(is_observed, points, means[:, None])
