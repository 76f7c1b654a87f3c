"""What the loop passes to an accelerator and to a stopping rule."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem.core.types import PyTree


class Evaluation(NamedTuple):
    """One evaluation of the EM map M, on flat parameters in the working units.

    Attributes:
        point: (size,) θ.
        image: (size,) M(θ).
        objective: the log-likelihood plus any log prior at θ.
    """

    point: Array
    image: Array
    objective: Array

    @property
    def residual(self) -> Array:
        """M(θ) - θ."""
        return self.image - self.point

    @property
    def relative_step(self) -> Array:
        """The largest entry of the residual, relative to 1 + |θ|."""
        return (abs(self.residual) / (1 + abs(self.point))).max()


class Step(NamedTuple):
    """The latest iteration of the loop.

    Attributes:
        current: the evaluation that it made.
        previous: the last accepted evaluation before it. It is NaN at the start.
        accepted: whether `current` is valid and did not lower the objective.
        plain: whether `current.point` is `previous.image`, and not an accelerator's proposal.
        stats: the statistics of the E step at `current.point`.
        score: a function that returns the gradient of the log-likelihood at `current.point`.
    """

    current: Evaluation
    previous: Evaluation
    accepted: Array
    plain: Array
    stats: PyTree
    score: Callable[[], Array]

    @property
    def plain_step(self) -> Array:
        """The point that plain EM reaches from the last accepted point."""
        return jnp.where(self.accepted, self.current.image, self.previous.image)

    @property
    def secant(self) -> Array:
        """The length of the move, divided by the length of the change in the residual.

        It estimates 1 / (1 - rate) along the move. After a plain step it is SQUAREM's step
        length, |r| / |v|.
        """
        move = self.current.point - self.previous.point
        change = self.current.residual - self.previous.residual
        return ((move**2).sum() / (change**2).sum()) ** 0.5
