"""A multinomial distribution of which only sums of cells are observed."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from numpy.typing import ArrayLike

from jaxem.core.data import Data
from jaxem.core.domains import Simplex
from jaxem.core.logarithms import xlogy
from jaxem.core.model import Model
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations
from jaxem.core.types import ValidationRule


class MultinomialStatistics(NamedTuple):
    """The expected complete log-likelihood is ``constant + exponents @ log(p)``.

    Attributes:
        exponents: (k,) expected exponents of `p` in the complete likelihood.
        constant: the expected sum of the logarithms of the coefficients.
    """

    exponents: Array
    constant: Array


class HiddenCells(NamedTuple):
    """The posterior of `GroupedMultinomial`.

    Attributes:
        counts: (rows, latent cells) expected counts.
    """

    counts: Array


class GroupedMultinomial(Model):
    """Multinomial counts whose latent cells are merged (Dempster, Laird and Rubin, 1977).

    Latent cell j has the probability ``coefficients[j] * prod(p ** exponents[j])``, and is counted
    in the observed cell ``groups[j]``. The data are one count for each observed cell, or several
    rows of such counts. A row that is all NaN is missing.

    Args:
        groups: (latent cells,) indices of observed cells, numbered from 0.
        coefficients: (latent cells,) positive factors.
        exponents: (latent cells, k) non-negative exponents.
    """

    class Params(BaseParams):
        """The parameters of `GroupedMultinomial`.

        Attributes:
            p: (k,) probabilities that sum to 1.
        """

        p: Simplex

    conjugates: ClassVar[Mapping[str, str]] = {"p": "Dirichlet"}
    vector_is_row = True
    values_are_counts = True

    def __init__(self, groups: ArrayLike, coefficients: ArrayLike, exponents: ArrayLike) -> None:
        self.groups = np.array(groups)
        self.coefficients = np.array(coefficients, float)
        self.exponents = np.array(exponents, float)
        _validate_cells(self.groups, self.coefficients, self.exponents)
        self._observed_cell_count = len(np.unique(self.groups))

    def compute_cell_probabilities(self, params: Params) -> tuple[Array, Array]:
        """Return the probabilities of the latent cells, and those of the observed cells."""
        bases = jnp.where(self.exponents > 0, jnp.asarray(params.p)[None], 1)  # (latent cells, k)
        latent = self.coefficients * (bases**self.exponents).prod(-1)
        return latent, jax.ops.segment_sum(latent, self.groups, self._observed_cell_count)

    def init(self, key: Array, data: Data) -> Params:
        k = self.exponents.shape[1]
        return self.Params(p=jnp.full(k, 1 / k))

    def e_step(self, params: Params, data: Data) -> tuple[MultinomialStatistics, Array]:
        # The complete data are the ordered draws, each with its latent cell.
        counts = data.weights @ self.posterior(params, data).counts  # (latent cells,)
        stats = MultinomialStatistics(counts @ self.exponents, counts @ jnp.log(self.coefficients))
        return stats, data.weights @ self.log_density(params, data)

    def m_step(self, stats: MultinomialStatistics, previous: Params) -> Params:
        total = stats.exponents.sum()  # 0 if no cell with a positive count depends on p
        return self.Params(p=jnp.where(total > 0, stats.exponents / total, previous.p))

    def q(self, params: Params, stats: MultinomialStatistics, previous: Params) -> Array:
        return stats.constant + xlogy(stats.exponents, params.p).sum()

    # Using a fit

    def log_density(self, params: Params, data: Data) -> Array:
        counts = jnp.nan_to_num(data.values)  # (rows, observed cells)
        log_coefficients = gammaln(counts.sum(-1) + 1) - gammaln(counts + 1).sum(-1)
        _, probabilities = self.compute_cell_probabilities(params)
        return log_coefficients + xlogy(counts, probabilities[None]).sum(-1)

    def posterior(self, params: Params, data: Data) -> HiddenCells:
        latent, observed = self.compute_cell_probabilities(params)
        conditional = latent / jnp.where(observed > 0, observed, 1)[self.groups]
        return HiddenCells(jnp.nan_to_num(data.values)[:, self.groups] * conditional[None])

    def sample(self, key: Array, params: Params, n: int) -> Array:
        """Return the (observed cells,) counts of `n` draws."""
        return jax.random.multinomial(key, n, self.compute_cell_probabilities(params)[1])

    # Restarts and priors

    def restart(self, key: Array, data: Data) -> Params:
        """Draw `p` uniformly from the simplex."""
        draws = jax.random.exponential(key, self.exponents.shape[1:])
        return self.Params(p=draws / draws.sum())

    def imagine(self, prior: PseudoObservations, previous: Params) -> MultinomialStatistics:
        return MultinomialStatistics(prior.rows.p * prior.center.p, jnp.zeros(()))

    # Sizes and validation

    def n_observations(self, data: Data) -> Array:
        return data.weights @ jnp.nansum(data.values, -1)

    def n_columns(self, params: Params) -> int:
        return self._observed_cell_count

    def check(self, data: Data) -> Iterable[ValidationRule]:
        counts = data.values
        if counts.shape[-1] != self._observed_cell_count:
            raise ValueError(
                f"data has {counts.shape[-1]} counts, but groups defines "
                f"{self._observed_cell_count} observed cells. Pass one count for each."
            )
        is_missing = counts != counts
        is_partly_missing = is_missing & ~is_missing.all(-1, keepdims=True)
        yield is_partly_missing, "a count is missing. Pass one count for every cell"
        yield (counts < 0) | (counts % 1 > 0), "counts must be non-negative integers"


def _validate_cells(groups: np.ndarray, coefficients: np.ndarray, exponents: np.ndarray) -> None:
    """Raise ValueError unless the arguments define a probability distribution for every p."""
    if exponents.ndim != 2 or not groups.shape == coefficients.shape == exponents.shape[:1]:
        raise ValueError(
            f"groups, coefficients and exponents have shapes {groups.shape}, {coefficients.shape} "
            f"and {exponents.shape}. Pass one group, one coefficient and one row of exponents for "
            "each latent cell."
        )
    indices = np.unique(groups)
    if groups.dtype.kind not in "iu" or not np.array_equal(indices, np.arange(len(indices))):
        raise ValueError("groups must be integers that number the observed cells 0, 1, 2, ...")
    if not ((coefficients > 0).all() and (exponents >= 0).all()):
        raise ValueError("coefficients must be positive, and exponents must not be negative.")
    p = np.random.default_rng(0).dirichlet(np.ones(exponents.shape[1]), 4)
    totals = (p[:, None] ** exponents).prod(-1) @ coefficients
    if not np.allclose(totals, 1, rtol=0, atol=1e-9):
        raise ValueError(
            "coefficients and exponents must give probabilities that sum to 1 for every p, but "
            f"at p = {p[0].round(3)} they sum to {totals[0]:.10g}. List every latent cell."
        )
