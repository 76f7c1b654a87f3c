"""The uniform distribution on a box."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxem.core.data import Data
from jaxem.core.domains import Real
from jaxem.core.params import Params as BaseParams
from jaxem.core.types import ValidationRule
from jaxem.core.units import Units
from jaxem.core.validation_issue import ValidationIssue
from jaxem.families.capabilities import Imputed
from jaxem.families.constant import ConstantFamily, align_setting, parse_setting
from jaxem.families.diagnostics import diagnose_columns


class Uniform(ConstantFamily):
    """x[j] ~ Uniform(low[j], high[j]), independently in each of d columns.

    In a mixture it is a component for outliers (Banfield and Raftery, 1993).

    Args:
        low: one lower bound, or one for each column. The default is each column's minimum.
        high: one upper bound, or one for each column. The default is each column's maximum.

    Parameter fields:
        low: (d,), which is never fitted.
        high: (d,), which is never fitted.
    """

    class Params(BaseParams):
        low: Real
        high: Real

    symmetries = frozenset({"shift", "scale", "columns"})

    def __init__(self, low: ArrayLike | None = None, high: ArrayLike | None = None) -> None:
        self.low = None if low is None else parse_setting("low", low)
        self.high = None if high is None else parse_setting("high", high)
        if self.low is not None and self.high is not None and (self.low >= self.high).any():
            raise ValueError(f"low must be below high, but they are {low!r} and {high!r}.")

    def infer(self, params: Params, data: Data) -> tuple[Array, None]:
        x = data.values  # (rows, d)
        low, high = jnp.atleast_2d(params.low), jnp.atleast_2d(params.high)  # (1, d) each
        # A change of units can round a bound past the value that defined it.
        tolerance = 8 * float(jnp.finfo(x.dtype).eps) * (abs(low) + abs(high))
        is_outside = (x < low - tolerance) | (x > high + tolerance)
        terms = jnp.where(is_outside, -jnp.inf, -jnp.log(high - low))
        return jnp.where(jnp.isnan(x), 0, terms).sum(1), None

    def start(self, data: Data, groups: Array) -> Params:
        bounds = jnp.nanmin(data.values, axis=0), jnp.nanmax(data.values, axis=0)
        return self.Params(*(jnp.stack([bound] * len(groups)) for bound in bounds))

    # Using a fit

    def impute(self, params: Params, data: Data) -> Imputed:
        midpoint, width = (params.low + params.high) / 2, params.high - params.low
        return Imputed.from_missing(data, midpoint, width**2 / 12)

    def sample(self, key: Array, params: Params, n: int, **arrays: Array) -> Array:
        draws = jax.random.uniform(key, (n, len(params.low)), float, params.low, params.high)
        return jnp.where((params.high > params.low)[None], draws, jnp.nan)

    # Fields and precision

    @property
    def known(self) -> Mapping[str, np.ndarray]:
        bounds = {"low": self.low, "high": self.high}
        return {name: bound for name, bound in bounds.items() if bound is not None}

    def convert(self, params: Params, units: Units) -> Params:
        return jax.tree.map(lambda bound: (bound - units.shift) / units.scale, params)

    def rounding(self, params: Params, units: Units) -> Array:
        return jnp.where(params.high > params.low, 0, jnp.inf).max()

    # Validation

    def check(self, data: Data) -> Iterable[ValidationRule]:
        for name, setting in self.known.items():
            bound = align_setting(name, setting, data)
            is_outside = data.values < bound if name == "low" else data.values > bound
            yield is_outside, f"a value lies beyond the Uniform's {name}. Widen the interval"

    def diagnose(self, data: Data) -> ValidationIssue | None:
        if self.low is not None and (np.nanmax(data.values, axis=0) <= self.low).any():
            message = "every value of a column is at or below the Uniform's low. Decrease low"
            return ValidationIssue(message)
        if self.high is not None and (np.nanmin(data.values, axis=0) >= self.high).any():
            message = "every value of a column is at or above the Uniform's high. Increase high"
            return ValidationIssue(message)
        return diagnose_columns(data.values, correlated=False, common_scale=False)
