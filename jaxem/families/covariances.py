"""Covariance structures, each with the same operations on its own storage format."""

from abc import ABC, abstractmethod
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core import linalg
from jaxem.core.domains import CovarianceDomain, Domain, PositiveDomain


class CovarianceStructure(ABC):
    """A constraint on a covariance matrix.

    In the methods, a `matrix` is (d, d) if the structure is correlated, and is otherwise the (d,)
    diagonal. `x` is always (d, rows).

    Attributes:
        domain: the domain of the covariance parameter.
        axis_count: the number of axes of the covariance parameter.
        is_correlated: whether the matrix has off-diagonal entries.
        has_common_scale: whether all columns have the same variance.
        is_shared: whether all components of a mixture have the same covariance.
    """

    domain: ClassVar[Domain]
    axis_count: ClassVar[int]
    is_correlated: ClassVar[bool]
    has_common_scale: ClassVar[bool] = False
    is_shared: ClassVar[bool] = False

    def constrain(self, matrix: Array) -> Array:
        """Return the maximum likelihood covariance parameter for a sample covariance `matrix`."""
        return matrix

    def expand(self, covariance: Array, d: int) -> Array:
        """Return the covariance parameter as a matrix."""
        return covariance

    def symmetrize(self, matrix: Array) -> Array:
        return (matrix + matrix.T) / 2

    def compute_monomials(self, x: Array) -> Array:
        """Return the (features, rows) table of 1, x and the distinct entries of x xᵀ."""
        factors = jnp.concatenate([jnp.ones_like(x[:1]), x])
        linear_indices = np.arange(1 + len(x))
        row_indices, column_indices = self.get_entry_indices(len(x))
        # XLA fuses gathered rows into one vectorized loop, but not concatenated rows.
        left = factors[np.r_[linear_indices, 1 + row_indices]]
        right = factors[np.r_[0 * linear_indices, 1 + column_indices]]
        return linalg.constrain_row_major(left * right)

    @abstractmethod
    def compute_outer_product(self, a: Array, b: Array) -> Array:
        """Return the matrix a bᵀ of two (d,) vectors."""

    @abstractmethod
    def compute_scatter(self, x: Array, weights: Array) -> Array:
        """Return the weighted sum of x xᵀ over the rows, as a matrix."""

    @abstractmethod
    def get_entry_indices(self, d: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and column indices of the distinct entries of a matrix."""

    @abstractmethod
    def pack_quadratic_form(self, matrix: Array) -> Array:
        """Return the coefficients of ``xᵀ matrix x`` on the distinct entries of x xᵀ."""

    @abstractmethod
    def unpack_entries(self, entries: Array, d: int) -> Array:
        """Return the matrix that has these distinct entries."""

    @abstractmethod
    def get_diagonal(self, matrix: Array) -> Array:
        """Return the (d,) diagonal."""

    @abstractmethod
    def from_diagonal(self, variances: Array) -> Array:
        """Return the matrix that has (d,) `variances` on its diagonal, and 0 elsewhere."""

    @abstractmethod
    def multiply(self, matrix: Array, x: Array) -> Array:
        """Return the (d, rows) product of `matrix` and `x`."""

    @abstractmethod
    def invert(self, matrix: Array) -> tuple[Array, Array]:
        """Return the inverse of `matrix`, and the logarithm of its determinant."""

    @abstractmethod
    def compute_whitener(self, matrix: Array) -> Array:
        """Return the matrix W for which ``W matrix Wᵀ`` is the identity."""


class Diagonal(CovarianceStructure):
    """Independent columns, stored as (d,) variances."""

    domain = PositiveDomain()
    axis_count = 1
    is_correlated = False

    def compute_outer_product(self, a: Array, b: Array) -> Array:
        return a * b

    def compute_scatter(self, x: Array, weights: Array) -> Array:
        return (x * x * weights[None]).sum(-1)

    def get_entry_indices(self, d: int) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(d), np.arange(d)

    def pack_quadratic_form(self, matrix: Array) -> Array:
        return matrix

    def unpack_entries(self, entries: Array, d: int) -> Array:
        return entries

    def get_diagonal(self, matrix: Array) -> Array:
        return matrix

    def from_diagonal(self, variances: Array) -> Array:
        return variances

    def multiply(self, matrix: Array, x: Array) -> Array:
        return matrix[:, None] * x

    def invert(self, matrix: Array) -> tuple[Array, Array]:
        return 1 / matrix, jnp.log(matrix).sum()

    def compute_whitener(self, matrix: Array) -> Array:
        return 1 / jnp.sqrt(matrix)


class Spherical(Diagonal):
    """Independent columns with equal variances, stored as one variance."""

    axis_count = 0
    has_common_scale = True

    def constrain(self, matrix: Array) -> Array:
        return matrix.mean()

    def expand(self, covariance: Array, d: int) -> Array:
        return jnp.broadcast_to(covariance, (d,))


class Full(CovarianceStructure):
    """An unconstrained covariance, stored as a (d, d) matrix."""

    domain = CovarianceDomain()
    axis_count = 2
    is_correlated = True

    def compute_outer_product(self, a: Array, b: Array) -> Array:
        return a[:, None] * b[None, :]

    def compute_scatter(self, x: Array, weights: Array) -> Array:
        return self.symmetrize((x * weights[None]) @ x.T)

    def get_entry_indices(self, d: int) -> tuple[np.ndarray, np.ndarray]:
        return np.tril_indices(d)

    def pack_quadratic_form(self, matrix: Array) -> Array:
        d = len(matrix)
        return (matrix * (2 - jnp.eye(d, dtype=matrix.dtype)))[self.get_entry_indices(d)]

    def unpack_entries(self, entries: Array, d: int) -> Array:
        indices = np.zeros((d, d), int)
        indices[self.get_entry_indices(d)] = np.arange(len(entries))
        return entries[np.maximum(indices, indices.T)]

    def get_diagonal(self, matrix: Array) -> Array:
        return linalg.diagonal(matrix)

    def from_diagonal(self, variances: Array) -> Array:
        return variances[None] * jnp.eye(len(variances), dtype=variances.dtype)

    def multiply(self, matrix: Array, x: Array) -> Array:
        return linalg.product(matrix, x)

    def invert(self, matrix: Array) -> tuple[Array, Array]:
        return linalg.invert(matrix)

    def compute_whitener(self, matrix: Array) -> Array:
        return linalg.whitener(matrix)


class Tied(Full):
    """One (d, d) matrix that all components share."""

    is_shared = True


#: The structure that each value of the `covariance` argument selects.
COVARIANCE_STRUCTURES: dict[str, CovarianceStructure] = {
    "full": Full(),
    "tied": Tied(),
    "diag": Diagonal(),
    "diagonal": Diagonal(),
    "spherical": Spherical(),
}
