"""Coordinates near a point in which the boundary of every domain is an ordinary point."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.coordinates import Coordinates
from jaxem.core.domains import Domain
from jaxem.core.problem import Derivatives, Problem


class Chart:
    """The objective as a function of the P coordinates u of `Domain.make_chart`.

    Attributes:
        origin: (P,) zeros.
        is_radial: (P,) a mask of the coordinates that scale the distance to a boundary.
        ranges: (P,) results of `Domain.get_coordinate_range`.
        magnitudes: (P,) 1 + |x| for a real parameter x, and infinity for any other.
    """

    def __init__(self, problem: Problem, point: Array) -> None:
        layout = problem.layout
        self._problem, self._fields = problem, list(layout.iterate_fields())
        self._point = layout.move_inside(point, float(jnp.finfo(point.dtype).eps) ** 2)
        self._charts = [
            x.domain.make_chart(x.extract(self._point), x.free) if x.free.any() else None
            for x in self._fields
        ]
        coordinates = Coordinates.from_point(layout, self._point)
        self._entries, self.origin = coordinates.entry, coordinates.origin
        is_radial = [x.domain.find_radial_coordinates(x.free.shape).ravel() for x in self._fields]
        self.is_radial = jnp.asarray(np.concatenate(is_radial))[self._entries]
        ranges = [x.domain.get_coordinate_range(self._point[x.indices]) for x in self._fields]
        self.ranges = jnp.concatenate(ranges)[self._entries]
        is_real = [np.full(x.free.size, type(x.domain) is Domain) for x in self._fields]
        magnitudes = jnp.where(np.concatenate(is_real), 1 + abs(self._point), np.inf)
        self.magnitudes = magnitudes[self._entries]
        # The derivative with respect to an entry that must stay 0 can be infinite.
        self._is_movable = layout.free & (self._point != layout.bounds[0].astype(point.dtype))

    def get_point(self, u: Array) -> Array:
        """Return the flat parameters at the (P,) coordinates `u`."""
        flat = jnp.zeros_like(self._point).at[self._entries].set(u, unique_indices=True)
        fields = [
            chart(field.extract(flat)).ravel() if chart else self._point[field.indices]
            for field, chart in zip(self._fields, self._charts, strict=True)
        ]
        return jnp.where(self._is_movable, jnp.concatenate(fields), self._point)

    def differentiate(self, u: Array, directions: Array | None = None) -> Derivatives:
        """Return the derivatives at `u`, with Hessian-vector products for (m, P) `directions`."""
        point, pull_back = jax.vjp(self.get_point, u)
        if directions is None:
            value, score, _ = self._problem.differentiate(point, point[None][:0])
            return Derivatives(value, pull_back(score)[0], u[None][:0])

        # The chain rule is explicit, because a problem may sum its rows outside of JAX.
        tangents = jax.vmap(lambda x: jax.jvp(self.get_point, (u,), (x,))[1])(directions)
        value, score, products = self._problem.differentiate(point, tangents)

        def transform_score(u: Array, score: Array) -> Array:
            return jax.vjp(self.get_point, u)[1](score)[0]

        transform = jax.vmap(lambda *x: jax.jvp(transform_score, (u, score), x), out_axes=(None, 0))
        return Derivatives(value, *transform(directions, products))
