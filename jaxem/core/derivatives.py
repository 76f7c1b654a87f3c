"""The two sides of (3.24), computed independently.

The Jacobian comes from the EM map. The information comes from Q and the log-likelihood, with
H = Q - log p(x), and never uses the M step. An error in either step makes the two sides disagree.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core import hooks
from jaxem.core.batching import map_in_batches
from jaxem.core.coordinates import Coordinates
from jaxem.core.problem import DatasetProblem


class Information(NamedTuple):
    """The information matrices over P free coordinates.

    Attributes:
        complete: (P, P) I_c of (3.25).
        missing: (P, P) I_m of (3.26).
        observed: (P, P) I_c - I_m.
        entries: (P,) the index of each coordinate in the flattened parameters.
    """

    complete: Array
    missing: Array
    observed: Array
    entries: Array


class Neighborhood(NamedTuple):
    """A problem as functions of the displacement from `point`, in free coordinates."""

    problem: DatasetProblem
    coordinates: Coordinates
    point: Array

    @classmethod
    def from_point(cls, problem: DatasetProblem, point: Array) -> "Neighborhood":
        return cls(problem, Coordinates.from_point(problem.layout, point), point)

    def get_point(self, displacement: Array) -> Array:
        return self.coordinates.displace(self.point, displacement)

    def recenter(self, displacement: Array) -> "Neighborhood":
        return self._replace(point=self.get_point(displacement))

    def objective(self, displacement: Array) -> Array:
        return self.problem.objective(self.get_point(displacement))

    def em_step(self, displacement: Array) -> Array:
        image = self.problem.em_step(self.get_point(displacement))
        return self.coordinates.gather(image - self.point)

    def make_q_function(self) -> Callable[[Array], Array]:
        stats, _ = self.problem.e_step(self.point)
        return lambda displacement: self.problem.q(self.get_point(displacement), stats, self.point)

    def compute_em_jacobian(self) -> tuple[Array, Array]:
        """Return M(θ) - θ, and the Jacobian of the EM map M."""
        return self.compute_jacobian(self.em_step)

    def compute_complete_information(self) -> Array:
        return self._compute_negative_hessian(self.make_q_function())[1]

    def compute_observed_information(self) -> tuple[Array, Array]:
        """Return the score and the observed information."""
        return self._compute_negative_hessian(self.objective)

    def get_unidentified_directions(self) -> Array:
        """Return the (coordinates, m) directions along which the likelihood is constant."""
        model, layout = self.problem.model, self.problem.layout
        directions = hooks.get_unidentified_directions(model, layout.unflatten(self.point))
        columns = [self.coordinates.gather(layout.flatten(x))[:, None] for x in directions]
        return jnp.hstack([jnp.zeros((layout.n_coordinates, 0)), *columns])

    def compute_units_jacobian(self) -> Array:
        """Return the (entries, coordinates) Jacobian of the parameters in the data's own units."""
        jacobian = jax.jacfwd(lambda x: self.problem.to_original(self.get_point(x)))
        return jacobian(self.coordinates.origin)

    def _compute_negative_hessian(self, function: Callable[[Array], Array]) -> tuple[Array, Array]:
        gradient, hessian = self.compute_jacobian(jax.grad(function))
        return gradient, -(hessian + hessian.T) / 2

    def compute_jacobian(self, function: Callable[[Array], Array]) -> tuple[Array, Array]:
        """Return the value and `jax.jacfwd` of `function` at the origin, in batches of columns."""
        origin = self.coordinates.origin
        size, batch_size = len(origin), self.problem.choose_batch_size(len(origin))
        batch_count = max(math.ceil(size / batch_size), 1)
        directions = jnp.eye(batch_count * batch_size, size, dtype=origin.dtype)
        values, columns = map_in_batches(
            lambda direction: jax.jvp(function, (origin,), (direction,)),
            directions,
            batch_size,
        )
        return values[0], columns[:size].T
