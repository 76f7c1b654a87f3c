"""A mixture of known components, in which only the weights are estimated."""

from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.accelerators import Accelerator
from jaxem.core.capabilities import available_if
from jaxem.core.data import Data
from jaxem.core.domains import SparseSimplexDomain
from jaxem.core.logarithms import xlogy
from jaxem.core.model import Model
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations
from jaxem.core.types import NumpyOrJaxArray, ValidationRule
from jaxem.models.composite import Membership
from jaxem.models.interior_point import InteriorPoint

_MAX_NEWTON_COMPONENTS = 512  # a Newton step takes O(k³) operations


class ProportionStatistics(NamedTuple):
    """Weighted sums over the rows.

    Attributes:
        weight: the total weight.
        gradient: (k,) the gradient of the log-likelihood, which is the sum of L / f.
        curvature: (k, k) its negative Hessian, or None if k is too large for `InteriorPoint`.
    """

    weight: Array
    gradient: Array
    curvature: Array | None


class MixtureProportions(Model):
    """The mixing weights of k known components (Redner and Walker, 1984).

    The data are the (rows, k) component likelihoods L, and row i has the density
    ``f[i] = L[i] @ weights``. A row that is all NaN is missing. A weight of 0 is a valid result.
    Q omits the terms in log L, which contain no parameter.

    Args:
        log: whether the data are the logarithms of L.
    """

    class Params(BaseParams):
        """The parameters of `MixtureProportions`.

        Attributes:
            weights: (k,) mixing weights that sum to 1.
        """

        weights: Annotated[Array, SparseSimplexDomain()]

    log: bool = False

    conjugates: ClassVar[Mapping[str, str]] = {"weights": "Dirichlet"}
    column_axes: ClassVar[Mapping[str, tuple[str, ...]]] = {"weights": ("values",)}
    _has_fixed_entries = False

    def features(self, data: Data) -> tuple[Array, Array]:
        """Return (k, rows) likelihoods divided by their row's maximum, and (rows,) log maxima."""
        x = jnp.where(jnp.isnan(data.values), 0 if self.log else 1, data.values).T
        maxima = x.max(0)
        if self.log:
            return jnp.exp(x - maxima[None]), maxima
        return x / maxima[None], jnp.log(maxima)

    def init(self, key: Array, data: Data) -> Params:
        k = data.values.shape[1]
        return self.Params(jnp.full(k, 1 / k))

    def e_step(self, params: Params, data: Data) -> tuple[ProportionStatistics, Array]:
        likelihoods, _ = data.features(self.features)
        ratios = likelihoods * (1 / (params.weights @ likelihoods))[None]  # (k, rows): L / f
        curvature = None
        if len(ratios) <= _MAX_NEWTON_COMPONENTS:
            curvature = (ratios * data.weights[None]) @ ratios.T
        stats = ProportionStatistics(data.weights.sum(), ratios @ data.weights, curvature)
        return stats, data.weights @ self.log_density(params, data)

    def m_step(self, stats: ProportionStatistics, previous: Params) -> Params:
        counts = previous.weights * stats.gradient  # (k,) sums of responsibilities
        return self.Params(counts / counts.sum())

    def q(self, params: Params, stats: ProportionStatistics, previous: Params) -> Array:
        return xlogy(previous.weights * stats.gradient, params.weights).sum()

    # Using a fit

    def log_density(self, params: Params, data: Data) -> Array:
        likelihoods, log_maxima = data.features(self.features)
        return jnp.log(params.weights @ likelihoods) + log_maxima

    def posterior(self, params: Params, data: Data) -> Membership:
        joint = data.features(self.features)[0].T * params.weights[None]  # (rows, k)
        return Membership(joint / joint.sum(1, keepdims=True))

    def predict(self, params: Params, data: Data) -> Array:
        return self.posterior(params, data).responsibilities.argmax(1)

    def sample(self, key: Array, params: Params, n: int) -> Array:
        raise TypeError(
            "MixtureProportions cannot draw samples, because it has only the likelihoods of its "
            "components. Sample from a Mixture of those components."
        )

    # Iteration

    @available_if(lambda model: not model._has_fixed_entries)
    def gap(self, params: Params, stats: ProportionStatistics) -> Array:
        """Return the bound on the remaining gain that follows from Jensen's inequality."""
        return stats.weight * jnp.log(stats.gradient.max() / stats.weight)

    def accelerator(self, params: Params) -> Accelerator | None:
        if self._has_fixed_entries or len(params.weights) > _MAX_NEWTON_COMPONENTS:
            return None
        return InteriorPoint()

    def with_fixed_entries(self, masks: Mapping[str, np.ndarray]) -> Self:
        return self.replace(_has_fixed_entries=bool(masks))

    # Priors

    def imagine(self, prior: PseudoObservations, previous: Params) -> ProportionStatistics:
        """Each pseudo-observation has a positive likelihood under one component only."""
        counts = prior.rows.weights * prior.center.weights
        weights = jnp.where(counts > 0, previous.weights, 1)
        curvature = jnp.diag(counts / weights**2) if len(counts) <= _MAX_NEWTON_COMPONENTS else None
        return ProportionStatistics(counts.sum(), counts / weights, curvature)

    # Sizes and validation

    def n_columns(self, params: Params) -> int:
        return jnp.shape(params.weights)[-1]

    def find_invalid_infinities(self, values: NumpyOrJaxArray) -> NumpyOrJaxArray:
        """With `log`, -inf is valid: it is a likelihood of 0."""
        return values == np.inf if self.log else (values == np.inf) | (values == -np.inf)

    def check(self, data: Data) -> Iterable[ValidationRule]:
        x, is_missing = data.values, data.values != data.values
        is_partly_missing = is_missing & ~is_missing.all(-1, keepdims=True)
        yield is_partly_missing, "a likelihood is missing. Pass all of a row's likelihoods, or none"
        if not self.log:
            yield x < 0, "likelihoods must not be negative. For logarithms, pass log=True"
        is_all_zero = (x == (-np.inf if self.log else 0)).all(-1)
        yield is_all_zero, "every component has a likelihood of 0. Remove the row, or use log=True"
