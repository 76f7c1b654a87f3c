"""EM for any exponential family, from equations (3.15) and (3.16)."""

from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxem.core.data import Data
from jaxem.core.domains import Real
from jaxem.core.model import Model
from jaxem.core.newton import maximize
from jaxem.core.params import Layout
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations
from jaxem.core.units import Units

# Tanh-sinh quadrature on (0, 1), which is accurate even if φ is singular just beyond an endpoint.
_QUADRATURE_GRID = np.arange(-40, 41) / 13
_QUADRATURE_NODES = 1 / (1 + np.exp(-np.pi * np.sinh(_QUADRATURE_GRID)))
_QUADRATURE_WEIGHTS = (
    np.pi * np.cosh(_QUADRATURE_GRID) * _QUADRATURE_NODES * (1 - _QUADRATURE_NODES) / 13
)
_QUADRATURE_RELATIVE_ERROR = 1e-9


class ExponentialFamilyStatistics(NamedTuple):
    """Weighted sums over the rows.

    Attributes:
        weight: the total weight.
        statistic: the sum of E[F | x], shaped like `theta`.
    """

    weight: Array
    statistic: Array


class Expectation(NamedTuple):
    """The posterior of `ExponentialFamily`.

    Attributes:
        statistic: (rows, *theta.shape) expected sufficient statistics E[F | x].
    """

    statistic: Array


class ExponentialFamily(Model):
    """Incomplete data from a full, minimal exponential family (Sundberg, 1974).

    The complete data y of a row have the density ``exp(θ·F(y) - φ(θ) + C(y))``, and the observed
    row x is a vector of columns. The E step computes η = E[F | x], and the M step solves
    ∇φ(θ) = η. Q omits E[C(y) | x], which does not depend on θ.

    Args:
        phi: the log-partition function ``φ(θ)``. Outside the family it should be NaN or infinite.
        start: a θ at which φ is finite.
        psi: ``ψ(θ, x)``, the logarithm of the integral of ``exp(θ·F(y) + C(y))`` over Y(x).
        expectation: ``E[F | x; θ]`` as a function of (θ, x), instead of `psi`. It determines the
            log-likelihood only up to a constant, which is chosen to make it 0 at `start`.
        inverse: θ as a function of η, if there is a closed form.
    """

    class Params(BaseParams):
        """The parameters of `ExponentialFamily`.

        Attributes:
            theta: the natural parameter, shaped like `start`.
        """

        theta: Real

    conjugates: ClassVar[Mapping[str, str]] = {"theta": ""}

    def __init__(
        self,
        phi: Callable[[Array], Array],
        start: ArrayLike,
        *,
        psi: Callable[[Array, Array], Array] | None = None,
        expectation: Callable[[Array, Array], Array] | None = None,
        inverse: Callable[[Array], Array] | None = None,
    ) -> None:
        if (psi is None) == (expectation is None):
            raise TypeError("ExponentialFamily requires exactly one of psi and expectation.")
        self.phi, self.psi, self.expectation, self.inverse = phi, psi, expectation, inverse
        self.start = start if isinstance(start, Array) else np.array(start, float)

    def init(self, key: Array, data: Data) -> Params:
        return self.Params(jnp.asarray(self.start, float))

    def e_step(self, params: Params, data: Data) -> tuple[ExponentialFamilyStatistics, Array]:
        statistic = jnp.tensordot(data.weights, self.posterior(params, data).statistic, 1)
        stats = ExponentialFamilyStatistics(data.weights.sum(), statistic)
        return stats, data.weights @ self.log_density(params, data)

    def m_step(self, stats: ExponentialFamilyStatistics, previous: Params) -> Params:
        return self.Params(self.to_natural(stats.statistic / stats.weight, previous.theta))

    def q(self, params: Params, stats: ExponentialFamilyStatistics, previous: Params) -> Array:
        return (params.theta * stats.statistic).sum() - stats.weight * self.phi(params.theta)

    # The two parameterizations

    def to_expectation(self, theta: ArrayLike) -> Array:
        """Return the expectation parameter η = ∇φ(θ)."""
        return jax.grad(self.phi)(jnp.asarray(theta, float))

    def to_natural(self, eta: ArrayLike, near: ArrayLike | None = None) -> Array:
        """Return the natural parameter θ that maximizes θ·η - φ(θ).

        Args:
            eta: the expectation parameter.
            near: where Newton's method starts if there is no `inverse`. The default is `start`.
        """
        target = jnp.asarray(eta, float)
        if self.inverse:
            return jnp.asarray(self.inverse(target))

        def evaluate_objective(flat_theta: Array, eta: Array) -> Array:
            return flat_theta @ eta.ravel() - self.phi(flat_theta.reshape(eta.shape))

        start = jnp.asarray(self.start if near is None else near, float).ravel()
        layout = Layout.from_params(self.Params(start))
        return maximize(evaluate_objective, start, target, layout).reshape(target.shape)

    # Using a fit

    def log_density(self, params: Params, data: Data) -> Array:
        if self.psi:
            return jax.vmap(self.psi, (None, 0))(params.theta, data.values) - self.phi(params.theta)
        return jax.vmap(self._integrate_score, (None, 0))(params.theta, data.values)

    def posterior(self, params: Params, data: Data) -> Expectation:
        compute_expectations = jax.vmap(self._compute_expected_statistic, (None, 0))
        return Expectation(compute_expectations(params.theta, data.values))

    def _compute_expected_statistic(self, theta: Array, row: Array) -> Array:
        """Return E[F | x; θ], which is the gradient of ψ."""
        expectation = jax.grad(self.psi) if self.psi else self.expectation
        assert expectation is not None
        return jnp.reshape(expectation(theta, row), theta.shape)

    def _integrate_score(self, theta: Array, row: Array) -> Array:
        """Return log p(x; θ) - log p(x; start), as the integral of the score along a line."""

        def differentiate_along(direction: Array, point: Array) -> Array:
            score = self._compute_expected_statistic(point, row) - self.to_expectation(point)
            return (score * direction).sum()

        start, end = jnp.asarray(self.start, float), jax.lax.stop_gradient(theta)
        segment, nodes = end - start, jnp.asarray(_QUADRATURE_NODES)
        integrand = jax.vmap(lambda t: differentiate_along(segment, start + t * segment))(nodes)
        integral = integrand @ _QUADRATURE_WEIGHTS
        # The second term is 0, but supplies the exact first and second derivatives in θ.
        return integral + differentiate_along(theta - end, (theta + end) / 2)

    # Priors and precision

    def imagine(self, prior: PseudoObservations, previous: Params) -> ExponentialFamilyStatistics:
        weight = prior.rows.theta.mean()
        return ExponentialFamilyStatistics(weight, weight * self.to_expectation(prior.center.theta))

    def rounding(self, params: Params, units: Units) -> Array:
        return jnp.full((), 0.0 if self.psi else _QUADRATURE_RELATIVE_ERROR)
