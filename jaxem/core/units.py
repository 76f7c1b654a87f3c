"""Changes of units, which let the engine work on standardized data."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.data import Data
from jaxem.core.linalg import dot, product
from jaxem.core.node import Node
from jaxem.core.types import PyTree

COVARIATE_SYMMETRIES = frozenset({"covariate shift", "covariate scale"})


class DesignBasis(NamedTuple):
    """The change from c covariates X to the last c columns of ``[1, X] @ matrix``.

    It replaces centering where that would change the model: without an intercept, or with a fixed
    one. The column of ones is unchanged, and enters the others only if the model has an intercept.

    Attributes:
        matrix: (1 + c, 1 + c), which converts coefficients from the new basis to the old.
        inverse_matrix: its inverse.
        center: (c,) any typical row of X. It affects only the rounding.
        tolerance: (c,) the magnitude below which a new covariate is set to 0. It is positive only
            for a collinear column, whose rounding errors must not be fitted as a covariate.
    """

    matrix: Array
    inverse_matrix: Array
    center: Array
    tolerance: Array

    @classmethod
    def orthogonalize(
        cls, table: Array, data: Data, has_intercept: bool, fixed_masks: np.ndarray
    ) -> "DesignBasis":
        """Orthonormalize the columns by modified Gram-Schmidt, as far as `fixed_masks` allow.

        Args:
            table: the (rows, c) covariates.
            data: their dataset. Only the rows with an observed response count.
            has_intercept: whether the model adds a column of ones.
            fixed_masks: (masks, 1 + c) coefficients that are fixed together. The coefficients of a
                mask depend only on each other in both bases, so the same mask applies in both.
        """
        order, can_subtract = _plan_orthogonalization(has_intercept, fixed_masks)
        weights = jnp.where(jnp.isnan(data.values).all(1), 0, data.weights).astype(table.dtype)
        fractions, identity = weights / weights.sum(), jnp.eye(len(order), dtype=table.dtype)
        columns = jnp.concatenate([jnp.ones_like(weights)[None], table.T])  # (1 + c, rows)
        columns = jnp.where(weights[None] > 0, columns, 0)
        center, magnitude = dot(fractions, columns[1:].T), abs(columns).max(1)
        magnitude = jnp.where(magnitude > 0, magnitude, 1)
        eps = float(jnp.finfo(table.dtype).eps)

        # Invariant: columns = transform @ original columns, each of which has magnitude 1.
        State = tuple[Array, Array, Array, Array]

        def project_out(state: State, j: Array) -> tuple[State, tuple[Array, Array]]:
            columns, transform, inverse, term_magnitude = state
            pivot, tolerance = columns[j], 16 * eps * term_magnitude[j]
            is_collinear = abs(pivot).max() <= tolerance
            mean_square = jnp.where(is_collinear, 1, dot(fractions, pivot[:, None] ** 2)[0])
            is_target = jnp.asarray(can_subtract)[j] & ~is_collinear
            slopes = jnp.zeros_like(magnitude)
            for _ in range(2):  # the second pass removes the rounding error of the sums
                change = jnp.where(is_target, dot(fractions * pivot, columns.T) / mean_square, 0)
                columns, slopes = columns - jnp.outer(change, pivot), slopes + change
            term_magnitude += abs(slopes) * abs(transform[j]).sum()
            transform -= jnp.outer(slopes, transform[j])
            state = columns, transform, inverse + jnp.outer(slopes, identity[j]), term_magnitude
            return state, (jnp.sqrt(mean_square), jnp.where(is_collinear, 2 * tolerance, 0))

        state = columns / magnitude[:, None], identity, identity, jnp.ones_like(magnitude)
        (_, transform, inverse, _), results = jax.lax.scan(project_out, state, jnp.asarray(order))
        scale, tolerance = (result[np.argsort(order)] for result in results)
        scale = scale.at[0].set(1)
        return cls(
            matrix=transform.T / magnitude[:, None] / scale[None],
            inverse_matrix=inverse.T * magnitude[None] * scale[:, None],
            center=center,
            tolerance=tolerance[1:],
        )

    def invert(self) -> "DesignBasis":
        """Return the change back to the original basis."""
        zeros = jnp.zeros_like(self.center)
        return DesignBasis(self.inverse_matrix, self.matrix, zeros, zeros)

    def apply(self, table: Array) -> Array:
        """Return the (rows, c) covariates in this basis."""
        # Large terms cancel only in `offset`, whose rounding error is the same for every row.
        offset = self.matrix[0, 1:] + dot(self.center, self.matrix[1:, 1:])
        table = product(table - self.center[None], self.matrix[1:, 1:]) + offset[None]
        return jnp.where(abs(table) < self.tolerance[None], 0, table)


def _plan_orthogonalization(
    has_intercept: bool, fixed_masks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the columns, and whether column i may be subtracted from column j."""
    indices = np.arange(fixed_masks.shape[1])
    # The last coefficient is only scaled. Mixtures are sorted by the first slope in the new basis.
    order = np.lexsort((indices == 1, fixed_masks.sum(0)))
    rank = np.argsort(order)
    # The subtraction adds a multiple of coefficient j to coefficient i.
    changes_fixed = (fixed_masks[:, :, None] & ~fixed_masks[:, None]).any(0)
    can_subtract = (rank[:, None] < rank[None]) & ~changes_fixed
    can_subtract[:, 0] = False
    can_subtract[0] &= has_intercept
    return order, can_subtract


class Units(Node):
    """The change from `values` to ``(values - shift) / scale``, column by column.

    Each shift and scale is one number, or one for each column.

    Attributes:
        shift: subtracted from `values`.
        scale: divides the shifted `values`.
        covariate_shift: the same for `covariates`.
        covariate_scale: the same for `covariates`.
        resolution: the relative precision in which the values were given.
        random_shift: the same for `random`.
        random_scale: the same for `random`.
        prior: set by the engine to the model's `PseudoObservations` in these units, or None.
        objective_offset: set by the engine to the dataset's `log_jacobian`, while the loop runs.
        covariate_basis: if not None, it replaces `covariate_shift` and `covariate_scale`.
        random_basis: the same for `random`.
    """

    shift: Array | float = 0.0
    scale: Array | float = 1.0
    covariate_shift: Array | float = 0.0
    covariate_scale: Array | float = 1.0
    resolution: Array | float = 0.0
    random_shift: Array | float = 0.0
    random_scale: Array | float = 1.0
    prior: PyTree = None
    objective_offset: Array | float = 0.0
    covariate_basis: DesignBasis | None = None
    random_basis: DesignBasis | None = None

    @classmethod
    def standard(
        cls, data: Data, symmetries: Collection[str] = ("shift", "scale", "columns")
    ) -> "Units":
        """Return the units that give mean 0 and variance 1, as far as `symmetries` allow.

        Args:
            data: one dataset.
            symmetries: any of "shift", "scale", "columns" (each column may have its own scale),
                "covariate shift" and "covariate scale".
        """
        shift, variance = _compute_moments(data.values, data, "shift" in symmetries)
        if "columns" not in symmetries:
            variance = jnp.full_like(variance, variance.mean())
        units = cls(shift, _to_scale(variance if "scale" in symmetries else 0 * variance))
        for name, design in (("covariate", data.covariates), ("random", data.random)):
            if "covariate scale" in symmetries and design is not None:
                shift, variance = _compute_moments(design, data, "covariate shift" in symmetries)
                changes = {f"{name}_shift": shift, f"{name}_scale": _to_scale(variance)}
                units = units.replace(**changes)
        return units

    def inverse(self) -> "Units":
        """Return the change back to the original units."""
        return self.replace(
            shift=-self.shift / self.scale,
            scale=1 / self.scale,
            covariate_shift=-self.covariate_shift / self.covariate_scale,
            covariate_scale=1 / self.covariate_scale,
            random_shift=-self.random_shift / self.random_scale,
            random_scale=1 / self.random_scale,
            covariate_basis=self.covariate_basis and self.covariate_basis.invert(),
            random_basis=self.random_basis and self.random_basis.invert(),
        )

    def apply(self, data: Data) -> Data:
        """Return `data` in these units."""
        data = replace(data, values=_rescale(data.values, self.shift, self.scale))
        if data.covariates is not None:
            data = replace(data, covariates=self._convert_design("covariate", data.covariates))
        if data.random is not None:
            data = replace(data, random=self._convert_design("random", data.random))
        if data.noise is not None:
            scale = jnp.atleast_2d(self.scale)
            if data.noise.ndim == 3:
                return replace(data, noise=data.noise / scale[:, None] / scale[:, :, None])
            data = replace(data, noise=data.noise / scale / scale)
        return data

    def _convert_design(self, design: Literal["covariate", "random"], table: Array) -> Array:
        if basis := getattr(self, f"{design}_basis"):
            return basis.apply(table)
        return _rescale(table, getattr(self, f"{design}_shift"), getattr(self, f"{design}_scale"))

    def get_coefficient_transform(
        self, design: Literal["covariate", "random"], size: int, has_intercept: bool
    ) -> Array:
        """Return the (size, size) matrix that converts coefficients of `design` to these units."""
        if basis := getattr(self, f"{design}_basis"):
            return basis.inverse_matrix[-size:, -size:]
        slope_count = size - has_intercept
        shift = jnp.broadcast_to(getattr(self, f"{design}_shift"), (slope_count,))
        scale = jnp.broadcast_to(getattr(self, f"{design}_scale"), (slope_count,))
        matrix = jnp.diag(jnp.append(jnp.ones(int(has_intercept), scale.dtype), scale))
        return matrix.at[0, 1:].set(shift) if has_intercept else matrix

    def log_jacobian(self, data: Data, include_missing: bool = False) -> Array:
        """Return the term that converts a log-density in these units to the original units.

        It covers the cells that were observed exactly, or all cells if `include_missing` is set.
        """
        terms = jnp.broadcast_to(jnp.log(self.scale), data.values.shape)
        if not include_missing and not data.complete:
            terms = jnp.where(jnp.isnan(data.values), 0, terms)
        if not include_missing and data.censored is not None:
            terms = jnp.where(data.censored[:, None] == 0, terms, 0)
        return -(data.weights * terms.sum(1)).sum()

    def get_rounding_variance(self, value: Array) -> Array:
        """Return the variance of the rounding errors in `value`, in these units and as given."""
        input_error = self.resolution * (value + self.shift / self.scale)
        return (float(jnp.finfo(value.dtype).eps) * value) ** 2 + input_error**2


def _rescale(table: Array, shift: Array | float, scale: Array | float) -> Array:
    return (table - jnp.atleast_2d(shift)) / jnp.atleast_2d(scale)


def _compute_moments(table: Array, data: Data, center: bool) -> tuple[Array, Array]:
    """Return each column's mean (0 unless `center` is set), and its mean square about that."""
    columns, fractions = table.T, (data.weights / data.weights.sum())[None]
    if not data.complete:
        fractions = jnp.where(jnp.isnan(columns), 0, fractions)
        fractions = fractions / fractions.sum(1)[:, None]
        columns = jnp.where(jnp.isnan(columns), 0, columns)
    mean = (columns * fractions).sum(-1) * float(center)
    return mean, (jnp.where(fractions > 0, columns - mean[:, None], 0) ** 2 * fractions).sum(-1)


def _to_scale(variance: Array) -> Array:
    return jnp.sqrt(jnp.where(variance > 0, variance, 1))
