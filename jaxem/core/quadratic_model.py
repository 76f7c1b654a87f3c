"""The second-order model of the objective in a chart, from a dense Hessian or a Krylov subspace."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.chart import Chart
from jaxem.core.linalg import decompose_symmetric
from jaxem.core.problem import Derivatives

MAX_DENSE_COORDINATES = 64
_MIN_BASIS_SIZE, _MAX_BASIS_SIZE, _MAX_BASIS_ELEMENTS = 16, 256, 2**25
_DENSE_SWEEPS, _RANDOM_SWEEPS, _PROBES_PER_SWEEP = 6, 3, 4
_MAX_RELATIVE_RESIDUAL = 1e-5  # squared, and relative to the squared Newton decrement
_OMITTED_CURVATURE = 1e-4  # assumed for the directions outside a Krylov subspace
_MAX_NEGLIGIBLE_GAIN = 1e-3  # nats


class QuadraticModel(NamedTuple):
    """A move of ``scale * (z @ vectors)`` gains ``slopes @ z - curvatures @ z² / 2``.

    Each coordinate is scaled to a curvature of about 1, so z is roughly in standard errors.

    Attributes:
        objective: at the origin.
        slopes: (m,) of the objective along `vectors`, without those of the active constraints.
        curvatures: (m,) ascending eigenvalues of the scaled observed information.
        vectors: (m, P) its orthonormal eigenvectors.
        scale: (P,) the unit of each coordinate.
        is_active: (P,) a mask of the coordinates that are held at a boundary.
        omitted_gain: an estimate of the gain outside the span of `vectors`.
        pass_count: the number of passes over the data that the model took.
    """

    objective: Array
    slopes: Array
    curvatures: Array
    vectors: Array
    scale: Array
    is_active: Array
    omitted_gain: Array
    pass_count: Array

    @property
    def is_near_boundary(self) -> Array:
        """A (P,) mask of the coordinates that would gain almost nothing by reaching a boundary."""
        return self.scale**-2 < _MAX_NEGLIGIBLE_GAIN

    def project_gradient(self, gradient: Array) -> Array:
        """Return the (m,) slopes of a (P,) `gradient`."""
        return self.vectors @ jnp.where(self.is_active, 0, self.scale * gradient)


def build_quadratic_model(chart: Chart, tol: Array, unreachable_gain: Array) -> QuadraticModel:
    """Return the model at the origin of `chart`. It is NaN if the derivatives are not finite.

    A constraint that would gain less than `unreachable_gain` is active, whatever `tol` is.
    """
    is_dense = len(chart.origin) <= MAX_DENSE_COORDINATES
    (objective, gradient, hessian), scale = (_equilibrate if is_dense else _estimate_scale)(chart)

    # A constraint is active if its score points outward, and reaching it would gain little.
    gains = jnp.where(chart.is_radial & (gradient <= 0), scale**-2, jnp.inf)
    max_gain = tol / 4 / jnp.maximum((gains < tol).sum().astype(tol.dtype), 2)
    is_active = gains < jnp.maximum(max_gain, jnp.minimum(unreachable_gain, _MAX_NEGLIGIBLE_GAIN))
    scaled_gradient = jnp.where(is_active, 0, scale * gradient)

    if is_dense:
        information, pass_count = -scale[:, None] * hessian * scale[None], jnp.int32(1)
        # A coordinate with no effect, such as an entry that stays 0, is not a flat direction.
        information += jnp.diag((~information.any(1)).astype(scale.dtype))
        curvatures, eigenvectors = decompose_symmetric(information)
        vectors, omitted_gain = eigenvectors.T, jnp.zeros_like(tol)
    else:
        lanczos = _run_lanczos(chart, scale, scaled_gradient, tol)
        information = lanczos.information + jnp.tril(lanczos.information, -1).T
        omitted_gain = lanczos.squared_residual / _OMITTED_CURVATURE
        curvatures, eigenvectors = decompose_symmetric(information)
        vectors, pass_count = eigenvectors.T @ lanczos.basis, _RANDOM_SWEEPS + lanczos.size
    slopes = jnp.where(jnp.isfinite(information).all(), vectors @ scaled_gradient, jnp.nan)
    return QuadraticModel(
        objective, slopes, curvatures, vectors, scale, is_active, omitted_gain, pass_count
    )


def _rescale(chart: Chart, scale: Array, row_norms: Array) -> Array:
    # Without a limit, a flat coordinate would be magnified until it dominates the others.
    return jnp.minimum(scale * jax.lax.rsqrt(jnp.where(row_norms > 0, row_norms, 1)), chart.ranges)


def _equilibrate(chart: Chart) -> tuple[Derivatives, Array]:
    """Return the dense Hessian, and the scale that gives its rows a norm of 1 (Ruiz, 2001)."""
    ones = jnp.ones_like(chart.origin)
    derivatives = chart.differentiate(chart.origin, jnp.diag(ones))
    hessian = (derivatives.products + derivatives.products.T) / 2

    def sweep_rows(_: Array, scale: Array) -> Array:
        return _rescale(chart, scale, scale * abs(hessian * scale[None]).max(1))

    scale = jax.lax.fori_loop(0, _DENSE_SWEEPS, sweep_rows, ones)
    return derivatives._replace(products=hessian), scale


def _estimate_scale(chart: Chart) -> tuple[Derivatives, Array]:
    """Apply `_equilibrate` with norms from random products (Bradley and Murray, 2011)."""

    def sweep_rows(scale: Array, signs: Array) -> tuple[Array, Derivatives]:
        derivatives = chart.differentiate(chart.origin, signs * scale[None])
        row_norms = jnp.sqrt(((derivatives.products * scale[None]) ** 2).mean(0))
        return _rescale(chart, scale, row_norms), derivatives

    signs = _draw_signs(chart, _RANDOM_SWEEPS, _PROBES_PER_SWEEP)
    scale, derivatives = jax.lax.scan(sweep_rows, jnp.ones_like(chart.origin), signs)
    return jax.tree.map(lambda x: x[0], derivatives), scale


def _draw_signs(chart: Chart, *shape: int) -> Array:
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (*shape, len(chart.origin)))
    return jnp.asarray(signs, chart.origin.dtype)


class _LanczosState(NamedTuple):
    basis: Array  # (m, P), with zeros after the first `size` rows
    information: Array  # (m, m) lower triangle, with the identity after the first `size` rows
    size: Array
    vector: Array  # the next row of `basis`, before it is normalized
    pivot: Array  # the last of the tridiagonal matrix's LDLᵀ decomposition
    squared_residual: Array  # of the Newton equations in the subspace
    squared_decrement: Array


def _run_lanczos(chart: Chart, scale: Array, gradient: Array, tol: Array) -> _LanczosState:
    """Restrict the scaled information to a Krylov subspace that contains the Newton step."""
    dtype, size = gradient.dtype, len(gradient)
    max_size = min(size, _MAX_BASIS_SIZE, max(_MAX_BASIS_ELEMENTS // size, _MIN_BASIS_SIZE))

    def extend_basis(state: _LanczosState) -> _LanczosState:
        squared_norm = state.vector @ state.vector
        vector = state.vector * jax.lax.rsqrt(jnp.where(squared_norm > 0, squared_norm, 1))
        basis = state.basis.at[state.size].set(vector)
        product = -scale * chart.differentiate(chart.origin, (scale * vector)[None]).products[0]
        row = basis @ product
        product -= row @ basis
        product -= (basis @ product) @ basis  # a second pass keeps the basis orthogonal
        pivot = row[state.size] - squared_norm / state.pivot
        return _LanczosState(
            basis=basis,
            information=state.information.at[state.size].set(row),
            size=state.size + 1,
            vector=product,
            pivot=pivot,
            squared_residual=state.squared_residual * (product @ product) / pivot**2,
            squared_decrement=state.squared_decrement + state.squared_residual / abs(pivot),
        )

    def is_incomplete(state: _LanczosState) -> Array:
        max_residual = _MAX_RELATIVE_RESIDUAL * jnp.maximum(state.squared_decrement, tol)
        is_inaccurate = (state.size < _MIN_BASIS_SIZE) | (state.squared_residual > max_residual)
        has_direction = (state.size == 0) | (state.vector @ state.vector > jnp.finfo(dtype).eps)
        return is_inaccurate & has_direction & (state.size < max_size)

    # The noise reveals negative curvature where the gradient is confined by a symmetry.
    amplitude = jnp.sqrt((gradient**2).mean()) / 100 + jnp.finfo(dtype).eps
    start, zero = gradient + amplitude * _draw_signs(chart), jnp.zeros((), dtype)
    state = _LanczosState(
        basis=jnp.zeros((max_size, size), dtype),
        information=jnp.eye(max_size, dtype=dtype),
        size=jnp.int32(0),
        vector=start,
        pivot=zero + jnp.inf,
        squared_residual=start @ start,
        squared_decrement=zero,
    )
    return jax.lax.while_loop(is_incomplete, extend_basis, state)
