"""Independent categorical variables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.data import Data
from jaxem.core.domains import Simplex
from jaxem.core.logarithms import log_dot, xlogy
from jaxem.core.node import parse_positive_integer
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations
from jaxem.core.types import ValidationRule
from jaxem.families.counts import CountFamily, is_count
from jaxem.families.numerics import safe_divide

_MAX_LEVELS = 2**24


class CategoricalFeatures(NamedTuple):
    """The one-hot encoding of the values. A missing value has no nonzero indicator."""

    indicators: Array  # (items · levels, rows)
    constant: Array  # (rows,): -inf for a row that has a value outside the levels, and else 0


class CategoricalStatistics(NamedTuple):
    """Weighted sums of 1 and of the indicators."""

    weight: Array
    counts: Array  # (items, levels)


class Categorical(CountFamily):
    """P(x[j] = c) = probabilities[j, c] for c = 0, 1, ..., independently for each item j.

    A mixture of this family is the latent class model (Goodman, 1974).

    Args:
        levels: the number of levels of each item, or one number for all items. At most 2²⁴.

    Parameter fields:
        probabilities: (items, max(levels)), with 0 after each item's last level.
    """

    class Params(BaseParams):
        probabilities: Simplex

    conjugates: ClassVar[dict[str, str]] = {"probabilities": "Dirichlet"}

    def __init__(self, levels: int | Sequence[int]) -> None:
        entries = np.ravel(levels).tolist() or [0]  # so that an empty sequence is rejected
        level_counts = tuple(parse_positive_integer("levels", entry) for entry in entries)
        if max(level_counts) > _MAX_LEVELS:
            raise ValueError(
                f"levels must be at most {_MAX_LEVELS:,}, not {max(level_counts):,}. Number the "
                "levels that occur consecutively, from 0."
            )
        self.levels: int | tuple[int, ...] = level_counts if np.ndim(levels) else level_counts[0]

    @property
    def _padding_mask(self) -> np.ndarray:
        """An (items or 1, levels) mask of the levels that an item does not have."""
        return np.arange(np.max(self.levels)) >= np.reshape(self.levels, (-1, 1))

    # E step, M step and Q

    def features(self, data: Data) -> CategoricalFeatures:
        x = data.values.T[:, None]  # (items, 1, rows)
        codes = jnp.arange(self._padding_mask.shape[1], dtype=x.dtype)
        is_level = x == codes[None, :, None]  # (items, levels, rows)
        is_in_support = (is_level.any(1) | jnp.isnan(x[:, 0])).all(0)
        indicators = is_level.reshape(-1, x.shape[-1]).astype(x.dtype)
        return CategoricalFeatures(indicators, jnp.where(is_in_support, 0, -jnp.inf))

    def infer(self, params: Params, data: Data) -> tuple[Array, None]:
        indicators, constant = data.features(self.features)
        return log_dot(params.probabilities.ravel(), indicators) + constant, None

    def statistics(
        self, params: Params, data: Data, weights: Array, latent: None
    ) -> CategoricalStatistics:
        counts = data.features(self.features).indicators @ weights
        return CategoricalStatistics(weights.sum(), counts.reshape(params.probabilities.shape))

    def m_step(self, stats: CategoricalStatistics, previous: Params) -> Params:
        totals = stats.counts.sum(1, keepdims=True)  # (items, 1)
        return self.Params(safe_divide(stats.counts, totals, previous.probabilities))

    def q(self, params: Params, stats: CategoricalStatistics, previous: Params) -> Array:
        return xlogy(stats.counts, params.probabilities).sum()

    # Starts

    def make_default_params(self, data: Data) -> Params:
        uniform = ~self._padding_mask / np.reshape(self.levels, (-1, 1))
        return self.Params(jnp.broadcast_to(uniform, (data.values.shape[1], uniform.shape[1])))

    def start(self, data: Data, groups: Array) -> Params:
        # The start of a large dataset uses a subsample, which may lack a rare level.
        frequencies = super().start(data, groups).probabilities  # (groups, items, levels)
        uniform = self.make_default_params(data).probabilities
        return self.Params(0.99 * frequencies + 0.01 * uniform[None])

    def get_clustering_points(self, data: Data) -> Array:
        return self.features(data).indicators

    def get_sort_key(self, params: Params) -> Array:
        """Return the mean of the first item."""
        probabilities = params.probabilities[0]
        return probabilities @ jnp.arange(len(probabilities), dtype=probabilities.dtype)

    # Priors and sampling

    def imagine(self, prior: PseudoObservations, previous: Params) -> CategoricalStatistics:
        counts = prior.rows.probabilities * prior.center.probabilities
        return CategoricalStatistics(jnp.zeros(()), jnp.where(self._padding_mask, 0, counts))

    def sample(self, key: Array, params: Params, n: int) -> Array:
        logits = jnp.log(params.probabilities)
        return jax.random.categorical(key, logits, shape=(n, len(logits))).astype(float)

    # Fields

    @property
    def constants(self) -> Mapping[str, np.ndarray]:
        return {"probabilities": self._padding_mask}

    @property
    def column_axes(self) -> Mapping[str, tuple[str | None, ...]]:
        return {"probabilities": ("values", None)}

    def n_columns(self, params: Params) -> int:
        return jnp.shape(params.probabilities)[-2]

    # Validation

    def check(self, data: Data) -> Iterable[ValidationRule]:
        x = data.values
        if np.ndim(self.levels) and (item_count := np.size(self.levels)) != x.shape[-1]:
            raise ValueError(
                f"levels has {item_count} items, but data has {x.shape[-1]} columns. "
                "Pass one for each column."
            )
        is_valid = is_count(x) & (x < np.array(self.levels, float, ndmin=x.ndim))
        yield (x == x) & ~is_valid, "a category must be an integer from 0 to levels - 1. Recode it"
