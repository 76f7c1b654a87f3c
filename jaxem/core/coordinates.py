"""Free coordinates near a point: its entries, except those that a sum or a symmetry implies."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem.core.params import Layout


class Coordinates(NamedTuple):
    """Coordinate i is the flat parameter `entry[i]`, and lies between `lower[i]` and `upper[i]`.

    Moving it by 1 also moves the flat parameter `partner[i]` by `sign[i]`.
    """

    entry: Array
    partner: Array
    sign: Array
    lower: Array
    upper: Array

    @classmethod
    def from_point(cls, layout: Layout, point: Array) -> "Coordinates":
        axes = []
        for field in layout.iterate_fields():
            entry, partner, sign = field.domain.get_coordinate_axes(
                field.extract(point), field.free
            )
            axes.append((entry + field.indices.start, partner + field.indices.start, sign))
        entries, partners, signs = map(jnp.concatenate, zip(*axes, strict=True))
        lower, upper = jnp.asarray(layout.bounds, point.dtype)[:, entries]
        return cls(entries, partners, signs.astype(point.dtype), lower, upper)

    @property
    def origin(self) -> Array:
        return jnp.zeros_like(self.sign)

    def displace(self, point: Array, displacement: Array) -> Array:
        moved = point.at[self.entry].add(displacement)
        return moved.at[self.partner].add(self.sign * displacement)

    def scatter(self, point: Array, displacement: Array) -> Array:
        """Return `displacement` as a vector like `point`: symmetric, but with no sum preserved."""
        unconstrained = self._replace(sign=jnp.maximum(self.sign, 0))
        return unconstrained.displace(jnp.zeros_like(point), displacement)

    def gather(self, point: Array) -> Array:
        return point[self.entry]
