"""Tables with missing values, as (columns, rows) arrays with a mask."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxem.core.data import Data
from jaxem.families.numerics import safe_divide


class Cells(NamedTuple):
    """The values of independent columns.

    Attributes:
        x: (d, rows) values, with 0 for a missing one.
        observed: (d, rows), 1 where a value is observed and else 0. None for complete data.
    """

    x: Array
    observed: Array | None

    @classmethod
    def from_data(cls, data: Data) -> "Cells":
        x = data.values.T
        if data.complete:
            return cls(x, None)
        return cls(jnp.where(jnp.isnan(x), 0, x), (~jnp.isnan(x)).astype(x.dtype))

    def mask_missing(self, terms: ArrayLike) -> Array:
        """Broadcast `terms` to (d, rows), with 0 for the missing cells."""
        terms = jnp.broadcast_to(terms, self.x.shape)
        return terms if self.observed is None else jnp.where(self.observed > 0, terms, 0)

    def sum_observed_weights(self, weights: Array) -> Array:
        """Return the (d,) total weight of each column's observed cells."""
        if self.observed is None:
            return jnp.full(len(self.x), weights.sum())
        return self.observed @ weights

    def center_by_group(self, groups: Array, default_mean: ArrayLike) -> tuple[Array, Array]:
        """Return the (groups, d) means, and the (d, rows) residuals from them.

        The residuals are scaled so that their weighted squares sum to the pooled variances.
        """
        group_weights = jax.vmap(self.sum_observed_weights)(groups)
        means = safe_divide(groups @ self.x.T, group_weights, default_mean)
        residuals = self.mask_missing(self.x - means.T @ (groups > 0).astype(means.dtype))
        return means, residuals / jnp.sqrt(self.sum_observed_weights(groups.sum(0)))[:, None]


def condition_draw(conditional_mean: Callable[[Data], Array], draw: Array, data: Data) -> Array:
    """Turn an unconditional `draw` of jointly Gaussian cells into one given the observed cells.

    This is Matheron's rule: the residual of a draw from its `conditional_mean` is independent of
    the cells that were conditioned on.
    """
    masked_draw = replace(data, values=draw + 0 * data.values)
    return conditional_mean(data) + draw - conditional_mean(masked_draw)
