"""Derivatives of a converged fit by the implicit function theorem.

At a fixed point θ = M(θ, x), so (I - ∂M/∂θ) dθ = ∂M/∂x dx. No step of the loop is stored.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.coordinates import Coordinates
from jaxem.core.derivatives import Neighborhood
from jaxem.core.precision import use_highest_matmul_precision
from jaxem.core.problem import DatasetProblem

MAX_DENSE_COORDINATES = 500  # above this, GMRES solves the system from matrix-vector products

Solution = tuple[Array, Array]  # a fixed point and its objective
_Arguments = tuple[DatasetProblem, Array, Solution]


@jax.custom_jvp
def attach_implicit_derivative(
    problem: DatasetProblem, start: Array, solution: Solution
) -> Solution:
    """Return `solution` as a function of `problem` and of the fixed entries of `start`."""
    return solution


@attach_implicit_derivative.defjvp
@use_highest_matmul_precision
def _compute_jvp(primals: _Arguments, tangents: _Arguments) -> tuple[Solution, Solution]:
    problem, start, _ = primals
    point, _ = solution = attach_implicit_derivative(*primals)
    layout = problem.layout
    coordinates = Coordinates.from_point(layout, point)

    def make_neighborhood(problem: DatasetProblem, start: Array) -> Neighborhood:
        center = layout.project(jnp.where(layout.free, point, start))
        return Neighborhood(problem, coordinates, center)

    def compute_residual(displacement: Array, problem: DatasetProblem, start: Array) -> Array:
        return make_neighborhood(problem, start).em_step(displacement) - displacement

    def compute_solution(displacement: Array, problem: DatasetProblem, start: Array) -> Solution:
        moved = make_neighborhood(problem, start).get_point(displacement)
        return moved, problem.objective(moved).astype(moved.dtype)

    origin = displacement = coordinates.origin
    if len(origin):
        _, forcing = jax.jvp(
            lambda *x: compute_residual(origin, *x), (problem, start), tangents[:2]
        )
        displacement = -_solve_linearized(
            make_neighborhood(problem, start),
            lambda x: compute_residual(x, problem, start),
            forcing,
        )
    _, tangent = jax.jvp(compute_solution, (origin, problem, start), (displacement, *tangents[:2]))
    return solution, tangent


def _solve_linearized(
    neighborhood: Neighborhood, function: Callable[[Array], Array], right_side: Array
) -> Array:
    if len(right_side) <= MAX_DENSE_COORDINATES:
        return jnp.linalg.solve(neighborhood.compute_jacobian(function)[1], right_side)
    _, operator = jax.linearize(function, neighborhood.coordinates.origin)
    return jax.lax.custom_linear_solve(operator, right_side, solve_by_gmres, solve_by_gmres)


def solve_by_gmres(operator: Callable[[Array], Array], right_side: Array) -> Array:
    """Solve ``operator(x) = right_side``. The result is NaN if GMRES does not converge."""
    eps = jnp.finfo(right_side.dtype).eps
    # JAX's GMRES mixes integer and float dtypes and ranks internally.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        solution, _ = jax.scipy.sparse.linalg.gmres(
            operator, right_side, tol=eps**0.6, restart=50, maxiter=40
        )
    residual_norm = jnp.linalg.norm(operator(solution) - right_side)
    return jnp.where(residual_norm <= eps**0.4 * jnp.linalg.norm(right_side), solution, jnp.nan)
