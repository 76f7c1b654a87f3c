"""The leading eigenvalues of both sides of (3.24) from matrix-vector products, for large models.

Newton steps use MINRES (Paige and Saunders, 1975), and the eigenvalues come from ARPACK (Lehoucq,
Sorensen and Yang, 1998).
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse.linalg import LinearOperator, eigs, eigsh, minres

from jaxem.analysis.generalized_eigen import solve_generalized_eigenproblem
from jaxem.analysis.local_derivatives import (
    DerivativeEvaluator,
    compile_for_tile,
    compute_checked_objective,
)
from jaxem.analysis.refinement import LocalDerivatives, NewtonStep
from jaxem.analysis.report import is_within_tolerance
from jaxem.core.derivatives import Neighborhood
from jaxem.runtime.compilation import Kernel

_SOLVER_TOLERANCE = 1e-10
_EIGENVALUE_ERROR = 1e-8  # the error that this tolerance leaves in an eigenvalue
_PROBE_COUNT = 16
_CAP_PROBE_COUNT = 4


def _apply_negative_hessian(function: Callable[[Array], Array], vector: Array) -> Array:
    return -jax.jvp(jax.grad(function), (jnp.zeros_like(vector),), (vector,))[1]


@compile_for_tile
def _estimate_derivatives(neighborhood: Neighborhood) -> tuple[Array, ...]:
    """Return the arrays of `LocalDerivatives`, with substitutes for the two diagonals.

    The diagonal of I_c is replaced by the norms of its rows, estimated from random probes.
    """
    coordinates, q = neighborhood.coordinates, neighborhood.make_q_function()
    origin = coordinates.origin
    probes = jax.random.rademacher(jax.random.key(0), (_PROBE_COUNT, len(origin)), origin.dtype)
    row_norms = jnp.sqrt((jax.vmap(partial(_apply_negative_hessian, q))(probes) ** 2).mean(0))
    # The observed diagonal is unknown. These values let a constraint become active only if the
    # distance to its bound is small in the complete information.
    values = coordinates.gather(neighborhood.point)
    distance = jnp.minimum(values - coordinates.lower, coordinates.upper - values)
    observed_diagonal = jnp.where(row_norms * distance**2 < 1e-2, 0.0, jnp.inf)
    objective = compute_checked_objective(neighborhood)
    score = jax.grad(neighborhood.objective)(origin)
    return (
        objective,
        score,
        observed_diagonal,
        row_norms,
        neighborhood.get_unidentified_directions(),
    )


@compile_for_tile
def _apply_observed_information(neighborhood: Neighborhood, vector: Array) -> Array:
    return _apply_negative_hessian(neighborhood.objective, vector)


@compile_for_tile
def _apply_complete_information(neighborhood: Neighborhood, vector: Array) -> Array:
    return _apply_negative_hessian(neighborhood.make_q_function(), vector)


@compile_for_tile
def _solve_complete_information(
    neighborhood: Neighborhood, vector: Array, is_free: Array, diagonal: Array
) -> Array:
    """Solve ``I_c @ x = vector`` in the free coordinates, preconditioned by `diagonal`."""
    q = neighborhood.make_q_function()
    return jax.scipy.sparse.linalg.cg(
        lambda x: is_free.astype(x.dtype) * _apply_negative_hessian(q, x),
        vector,
        M=lambda x: jnp.where(is_free, x / diagonal, 0),
        tol=_SOLVER_TOLERANCE / 1000,
        maxiter=10_000,
    )[0]


@compile_for_tile
def _apply_em_jacobian(neighborhood: Neighborhood, vector: Array) -> tuple[Array, ...]:
    return jax.jvp(neighborhood.em_step, (neighborhood.coordinates.origin,), (vector,))


@compile_for_tile
def _convert_to_original(neighborhood: Neighborhood, vectors: Array) -> tuple[Array, ...]:
    """Return the flat parameters and the (P, count) tangent `vectors` in the data's own units."""
    problem, coordinates, _ = neighborhood
    point, push_forward = jax.linearize(
        lambda x: problem.to_original(neighborhood.get_point(x)), coordinates.origin
    )
    return point, jax.vmap(lambda x: coordinates.gather(push_forward(x)), 1, 1)(vectors)


class _Operators:
    """Linear operators at one fit, on its free coordinates, scaled so that I_c has unit diagonal.

    If `is_capped`, that diagonal is first limited as in `cap_complete_information`, and `complete`
    is the identity. Only `complete` and `observed` are then meaningful.

    Attributes:
        complete: I_c.
        complete_inverse: I_c⁻¹.
        observed: I_c - I_m.
        jacobian: the Jacobian of the EM map.
    """

    def __init__(
        self,
        evaluator: DerivativeEvaluator,
        derivatives: LocalDerivatives,
        displacement: np.ndarray,
        on_boundary: np.ndarray,
        is_capped: bool = False,
    ) -> None:
        self.evaluator, self.displacement, self.is_free = evaluator, displacement, ~on_boundary[0]
        diagonal = derivatives.complete_diagonal[0]
        if is_capped:
            diagonal = np.minimum(diagonal, self._estimate_largest_observed_row())
        self.diagonal = np.where(diagonal > 0, diagonal, 1)
        self.scale = self.diagonal[self.is_free] ** -0.5
        self.complete = self._make_operator(
            np.copy if is_capped else partial(self._apply, _apply_complete_information)
        )
        self.complete_inverse = self._make_operator(self._solve)

        # Deflation changes the eigenvalue of each unidentified direction from 1 to 0.
        unidentified = np.nan_to_num(
            derivatives.unidentified[0, self.is_free] / self.scale[:, None]
        )
        duals = np.reshape([self.complete @ x for x in unidentified.T], unidentified.T.shape)
        coefficients = np.linalg.pinv(np.nan_to_num(duals @ unidentified)) @ duals
        self.observed = self._make_operator(
            lambda x: self._apply(_apply_observed_information, x) + duals.T @ (coefficients @ x)
        )
        self.jacobian = self._make_operator(
            lambda x: self.linearize_em_map(x)[1] - unidentified @ (coefficients @ x)
        )

    def to_displacement(self, vector: np.ndarray) -> np.ndarray:
        """Return `vector` as a (1, P) displacement in the unscaled coordinates."""
        displacement = np.zeros_like(self.displacement)
        displacement[0, self.is_free] = vector * self.scale
        return displacement

    def linearize_em_map(self, vector: np.ndarray) -> list[np.ndarray]:
        """Return M(θ) - θ, and the product of the Jacobian of M and `vector`."""
        tangent = self.to_displacement(vector)
        results = self.evaluator.evaluate(_apply_em_jacobian, self.displacement, tangent)
        return [result[0, self.is_free] / self.scale for result in results]

    def compute_norm(self, vector: np.ndarray) -> float:
        """Return the length of `vector` in the complete information."""
        return abs(vector @ (self.complete @ vector)) ** 0.5

    def _estimate_largest_observed_row(self) -> float:
        """Return the largest norm of a row of I_c - I_m on the face, from random probes."""
        probes = np.random.default_rng(0).normal(size=(_CAP_PROBE_COUNT, 1, len(self.is_free)))
        apply = partial(self.evaluator.evaluate, _apply_observed_information, self.displacement)
        products = np.concatenate([apply(probe * self.is_free) for probe in probes])
        return float(np.sqrt((products[:, self.is_free] ** 2).mean(0).max(initial=0)))

    def _apply(self, kernel: Kernel[Array], vector: np.ndarray) -> np.ndarray:
        product = self.evaluator.evaluate(kernel, self.displacement, self.to_displacement(vector))
        return product[0, self.is_free] * self.scale

    def _solve(self, vector: np.ndarray) -> np.ndarray:
        right_side = self.to_displacement(vector / self.scale**2)
        arrays = right_side, self.is_free[None], self.diagonal[None]
        solution = self.evaluator.evaluate(_solve_complete_information, self.displacement, *arrays)
        return solution[0, self.is_free] / self.scale

    def _make_operator(self, matvec: Callable[[np.ndarray], np.ndarray]) -> LinearOperator:
        return LinearOperator((len(self.scale),) * 2, lambda x: matvec(x.ravel()), dtype=float)


def _compute_newton_step(
    evaluator: DerivativeEvaluator,
    derivatives: LocalDerivatives,
    displacement: np.ndarray,
    on_boundary: np.ndarray,
    has_small_variance: np.ndarray,
) -> NewtonStep:
    operators = _Operators(evaluator, derivatives, displacement, on_boundary, has_small_variance[0])
    score = derivatives.score[0, operators.is_free] * operators.scale
    step = np.full_like(score, np.nan)
    if evaluator.is_usable[0] and np.isfinite(score).all():
        step, _ = minres(operators.observed, score, rtol=_SOLVER_TOLERANCE, maxiter=500)
    return NewtonStep(
        displacement=operators.to_displacement(step),
        observed_norm=np.array([abs(step @ score) ** 0.5]),
        complete_norm=np.array([operators.compute_norm(step)]),
    )


def _compute_curvatures(
    evaluator: DerivativeEvaluator,
    derivatives: LocalDerivatives,
    displacement: np.ndarray,
    directions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the complete and the observed information along (1, m, P) `directions`."""
    complete, observed = (
        np.array(
            [[evaluator.evaluate(kernel, displacement, x[None])[0] @ x for x in directions[0]]]
        )
        for kernel in (_apply_complete_information, _apply_observed_information)
    )
    return complete, observed


def _compute_min_capped_fraction(operators: _Operators, start: np.ndarray) -> np.ndarray:
    """Return the (1,) smallest eigenvalue of the observed information, for capped `operators`."""
    if len(start) == 1:
        return np.asarray(operators.observed @ np.ones(1))
    shifted = 2 * operators.complete - operators.observed
    basis_size = min(32, len(start))
    values, _ = eigsh(shifted, 1, which="LA", v0=start, tol=_SOLVER_TOLERANCE, ncv=basis_size)
    return 2 - np.asarray(values)


def _compute_leading_spectra(
    operators: _Operators, start: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `count` eigenvalues and eigenvectors of I_c⁻¹ I_m, and eigenvalues of the Jacobian."""
    if count >= len(start) - 1:  # a boundary left too few free coordinates for ARPACK
        identity, on_boundary = np.eye(len(start))[None], np.zeros((1, len(start)), bool)
        complete, observed, jacobian = (
            (x @ identity[0])[None]
            for x in (operators.complete, operators.observed, operators.jacobian)
        )
        eigen = solve_generalized_eigenproblem(complete, observed, identity[..., :0], on_boundary)
        spectrum = np.linalg.eigvals(np.nan_to_num(jacobian[0]))
        spectrum = spectrum[np.argsort(-abs(spectrum))][:count]
        return 1 - eigen.observed_fractions[0, :count], eigen.vectors[0, :, :count], spectrum
    basis_size = min(2 * count + 30, len(start))
    options = {"k": count, "v0": start, "tol": _SOLVER_TOLERANCE, "ncv": basis_size}
    # Both spectra are shifted by 1, because ARPACK fails on a zero matrix.
    shifted_missing = 2 * operators.complete - operators.observed
    values, vectors = eigsh(
        shifted_missing,
        M=operators.complete,
        Minv=operators.complete_inverse,
        which="LA",
        **options,
    )
    shifted_jacobian = LinearOperator(
        shifted_missing.shape, lambda x: operators.jacobian @ x + x, dtype=float
    )
    spectrum = eigs(shifted_jacobian, return_eigenvectors=False, **options) - 1
    return values[::-1] - 1, vectors[:, ::-1], spectrum[np.argsort(-abs(spectrum))]


def compute_matrix_free_fields(evaluator: DerivativeEvaluator, count: int) -> dict[str, np.ndarray]:
    """Return the fields of a `Report` with `count` eigenvalues, for a tile of one fit."""
    refined = evaluator.refine(
        _estimate_derivatives,
        partial(_compute_newton_step, evaluator),
        partial(_compute_curvatures, evaluator),
    )
    displacement = refined.displacement
    operators = _Operators(evaluator, refined.derivatives, displacement, refined.on_boundary)
    start = np.random.default_rng(0).normal(size=len(operators.scale))
    if refined.is_defined[0] and count <= len(start):
        values, vectors, spectrum = _compute_leading_spectra(operators, start, count)
        errors = operators.jacobian @ vectors - vectors * values
        discrepancy = np.array([np.linalg.norm([operators.compute_norm(x) for x in errors.T])])
        residual = np.array([operators.compute_norm(operators.linearize_em_map(start)[0])])
    else:
        values, spectrum = np.full((2, count), np.nan)
        discrepancy, residual = np.full((2, 1), np.nan)
        vectors = np.zeros((len(start), count))

    min_fraction = 1 - values[:1]
    if refined.has_small_variance[0] and np.isfinite(min_fraction[0]):
        capped = _Operators(evaluator, refined.derivatives, displacement, refined.on_boundary, True)
        min_fraction = _compute_min_capped_fraction(capped, start)

    directions = np.stack([operators.to_displacement(vector) for vector in vectors.T], axis=-1)
    point, eigenvectors = evaluator.evaluate(_convert_to_original, displacement, directions)
    slowest = directions[:, :, 0]
    dual = evaluator.evaluate(_apply_complete_information, displacement, slowest)
    contributions, eigenvalue_error = abs(slowest * dual), np.full(1, _EIGENVALUE_ERROR)
    return {
        "rate": abs(spectrum[:1]),
        "discrepancy": discrepancy,
        "residual": residual,
        "agrees": is_within_tolerance(discrepancy, residual, eigenvalue_error),
        "moved": refined.distance,
        "verdict": refined.classify_points(min_fraction, eigenvalue_error),
        "params": point,
        "on_boundary": refined.on_boundary,
        "eigenvalues": values[None],
        "eigenvectors": eigenvectors,
        "jacobian_eigenvalues": spectrum.real[None],
        "slowest_direction": contributions / contributions.sum(),
    }
