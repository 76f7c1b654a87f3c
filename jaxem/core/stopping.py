"""Stopping rules. To give a new rule a name for the `stop` option, add it to `STOPPING_RULES`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem.core.capabilities import SupportsExactGap, supports
from jaxem.core.node import Node, resolve_option
from jaxem.core.problem import Problem
from jaxem.core.spec import resolve_model
from jaxem.core.step import Step
from jaxem.core.types import PyTree

_MAX_FAST_SECANT = 20
_MIN_STALLED_SECANT = 60


class StoppingRule(Node):
    """A distance from the solution. The loop stops at an accepted point where it is below `tol`.

    A subclass defines `distance`, and `init` if it has a state. Pass an instance as `stop`.
    """

    def init(self) -> PyTree:
        """Return the initial state, as a pytree of arrays that is carried from step to step."""
        return ()

    def distance(
        self, state: PyTree, step: Step, gain: Array, problem: Problem
    ) -> tuple[Array, PyTree]:
        """Return the distance at `step.current`, and the next state.

        The loop calls this after every evaluation, including the first and the rejected ones.
        In the first, `step.previous` is NaN. A distance of NaN never stops the loop.

        Args:
            state: the result of `init`, or of the last call.
            step: the latest iteration, with flat parameters and objectives in the working units.
            gain: the first-order gain in the objective from the next plain step.
            problem: the model bound to its data. ``problem.to_original(point)`` and
                ``problem.to_original_objective(objective)`` convert to the data's own units.
        """
        raise NotImplementedError


class GapState(NamedTuple):
    """The largest secant of a run so far, and the gain at its last accepted point."""

    max_secant: Array
    previous_gain: Array

    @property
    def is_fast(self) -> Array:
        """Whether the rate is low enough for its estimate to be accurate."""
        return self.max_secant < _MAX_FAST_SECANT

    @property
    def is_stalling(self) -> Array:
        """Whether the rate is too near 1 for extrapolation to work well."""
        return self.max_secant > _MIN_STALLED_SECANT


class Gap(StoppingRule):
    """The log-likelihood still to be gained, in nats. This is the default.

    At a linear rate at most ``gain / (2 (1 - rate))`` remains. The largest secant so far estimates
    ``1 / (1 - rate)``, with a tenfold margin because it is an underestimate. A model's own exact
    bound replaces this estimate.
    """

    def init(self) -> GapState:
        return GapState(jnp.ones(()), jnp.full((), -1.0))

    def distance(
        self, state: GapState, step: Step, gain: Array, problem: Problem
    ) -> tuple[Array, GapState]:
        model, point = problem.model, step.current.point
        if supports(model, SupportsExactGap):
            return model.gap(problem.layout.unflatten(point), step.stats), state
        if not resolve_model(model).has_q:  # a flat objective gives no measure of progress
            gain = jnp.where(gain == 0, step.current.relative_step, gain)
        secant = jnp.where(step.accepted, step.secant, 1)
        max_secant = jnp.minimum(jnp.fmax(state.max_secant, secant), 1e6)
        # Gains that grow, however small they are, mean that the run leaves a saddle or a boundary.
        gap = jnp.where(gain > state.previous_gain, jnp.inf, 5 * gain * max_secant)
        return gap, GapState(max_secant, jnp.where(step.accepted, gain, state.previous_gain))


class Residual(StoppingRule):
    """The Euclidean length of M(θ) - θ over all entries, in the data's own units."""

    def distance(
        self, state: tuple[()], step: Step, gain: Array, problem: Problem
    ) -> tuple[Array, tuple[()]]:
        image, point = map(problem.to_original, (step.current.image, step.current.point))
        return jnp.linalg.norm(image - point), state


class Change(StoppingRule):
    """The largest change of an entry since the last accepted point, in the data's own units."""

    def distance(
        self, state: tuple[()], step: Step, gain: Array, problem: Problem
    ) -> tuple[Array, tuple[()]]:
        new, old = map(problem.to_original, (step.current.point, step.previous.point))
        return abs(new - old).max(), state


STOPPING_RULES = {"gap": Gap, "residual": Residual, "change": Change}


def resolve_stopping_rule(option: StoppingRule | str) -> StoppingRule:
    return resolve_option("stop", option, StoppingRule, STOPPING_RULES)
