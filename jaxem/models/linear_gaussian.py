"""The M step and Q of a linear Gaussian conditional, ``y = matrix @ x + N(0, covariance)``."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem.core.linalg import diagonal, invert, product
from jaxem.families.numerics import LOG_2PI, bound_cancellation_error


class LinearGaussian(NamedTuple):
    """The distribution of a (d,) response y given (n,) regressors x.

    Attributes:
        matrix: (d, n) coefficients.
        covariance: (d, d) covariance of the noise.
    """

    matrix: Array
    covariance: Array


class RegressionStatistics(NamedTuple):
    """Expected weighted sums, where e is the residual under the matrix of the E step.

    Attributes:
        weight: the total weight.
        gram: (n, n) sum of x xᵀ.
        cross: (d, n) sum of e xᵀ.
        scatter: (d, d) sum of e eᵀ.
    """

    weight: Array
    gram: Array
    cross: Array
    scatter: Array

    @classmethod
    def from_prior(
        cls, covariance: Array, rows: Array, regressor_count: int
    ) -> "RegressionStatistics":
        """Return the statistics of pseudo-observations that inform only the covariance."""
        cross = jnp.zeros((len(covariance), regressor_count), covariance.dtype)
        return cls(rows.mean(), cross.T @ cross, cross, rows.mean() * covariance)

    def compute_scatter(self, matrix_change: Array) -> Array:
        """Return the sum of e eᵀ after `matrix_change` is added to the matrix."""
        shift_scatter = product(product(matrix_change, self.gram), matrix_change.T)
        scatter = self.scatter + shift_scatter - 2 * product(matrix_change, self.cross.T)
        cancellation_error = bound_cancellation_error(diagonal(shift_scatter))
        return (scatter + scatter.T) / 2 + jnp.diag(cancellation_error)

    def maximize_q(self, previous: LinearGaussian, is_matrix_fixed: bool = False) -> LinearGaussian:
        """Return the M step. It is `previous` if the weight is 0, as in sequences of one step."""
        has_weight = self.weight > 0
        identity = jnp.eye(len(self.gram), dtype=self.gram.dtype)
        gram = jnp.where(self.gram.trace() > 0, self.gram, identity)
        change = 0 * self.cross if is_matrix_fixed else product(self.cross, invert(gram)[0])
        covariance = self.compute_scatter(change) / jnp.where(has_weight, self.weight, 1)
        return LinearGaussian(
            previous.matrix + change, jnp.where(has_weight, covariance, previous.covariance)
        )

    def compute_q(self, conditional: LinearGaussian, previous: LinearGaussian) -> Array:
        """Return Q(conditional | previous)."""
        precision, log_determinant = invert(conditional.covariance)
        scatter = self.compute_scatter(conditional.matrix - previous.matrix)
        mahalanobis = (precision * scatter).sum()
        return -(self.weight * (len(precision) * LOG_2PI + log_determinant) + mahalanobis) / 2


def estimate_covariance_rounding_error(covariance: Array) -> Array:
    """Return the relative rounding error of a (d, d) covariance in its least precise direction."""
    eps = jnp.finfo(covariance.dtype).eps
    return eps * (diagonal(covariance) * diagonal(invert(covariance)[0])).sum()
