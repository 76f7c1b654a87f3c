"""The semirings in which the recursion along a Markov chain runs.

Scaled probabilities are fast, logarithms cannot underflow, and max-plus gives the Viterbi path.
The states are on the first axis of every array.
"""

from abc import ABC, abstractmethod
from functools import reduce
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.linalg import constrain_row_major
from jaxem.core.logarithms import safe_log

if TYPE_CHECKING:
    from jax.numpy import BinaryUfunc

_MAX_UNROLLED_STATES = 8  # unrolled terms fuse, and a reduction does not


def _reduce_states(operation: "BinaryUfunc", x: Array) -> Array:
    if len(x) > _MAX_UNROLLED_STATES:
        return operation.reduce(x, axis=0)
    return reduce(operation, list(x))


def _append_axes(transition: Array, x: Array) -> Array:
    """Give the (k, k) `transition` an axis of length 1 for each axis of `x` after the first."""
    return transition.reshape(transition.shape + (1,) * (x.ndim - 1))


def compute_log_scale(logarithms: Array) -> Array:
    """Return the maximum over the states, or 0 if all are -inf. It has no derivative."""
    maximum = _reduce_states(jnp.maximum, jax.lax.stop_gradient(logarithms))
    return jnp.where(maximum == -jnp.inf, 0, maximum)


class Semiring(ABC):
    """A representation of probabilities, with its sum and product.

    Attributes:
        one: the representation of probability 1.
    """

    one: float

    @abstractmethod
    def from_log(self, logarithms: Array) -> Array: ...

    @abstractmethod
    def to_log(self, x: Array) -> Array: ...

    @abstractmethod
    def to_probabilities(self, x: Array) -> Array: ...

    @abstractmethod
    def multiply(self, x: Array, y: Array) -> Array: ...

    @abstractmethod
    def divide(self, x: Array, y: Array) -> Array: ...

    @abstractmethod
    def sum_states(self, x: Array) -> Array: ...

    @abstractmethod
    def apply_transition(self, x: Array, transition: Array) -> Array:
        """Advance (k,) or (k, m) distributions by one step. `transition` holds probabilities."""

    @abstractmethod
    def count_transitions(
        self, source: Array, transition: Array, target: Array, weights: Array
    ) -> Array:
        """Return the (k, k) sums over t of ``source[i, t] · transition[i, j] · target[j, t]``.

        `weights` multiplies each step. `transition` and the result are ordinary numbers.
        """

    def constrain_layout(self, x: Array) -> Array:
        """Choose the memory layout of a (k, steps) result, which a scan stores step by step."""
        return x

    def is_accurate(self, backward: Array) -> Array | bool:
        """Return whether underflow is negligible at each step of the (k, steps) `backward`."""
        return True


class ProbabilitySemiring(Semiring):
    """Probabilities, which the recursion rescales at every step."""

    one = 1.0

    def from_log(self, logarithms: Array) -> Array:
        return jnp.exp(logarithms)

    def to_log(self, x: Array) -> Array:
        return jnp.log(x)

    def to_probabilities(self, x: Array) -> Array:
        return x

    def multiply(self, x: Array, y: Array) -> Array:
        return x * y

    def divide(self, x: Array, y: Array) -> Array:
        return x / y

    def sum_states(self, x: Array) -> Array:
        return _reduce_states(jnp.add, x)

    def apply_transition(self, x: Array, transition: Array) -> Array:
        if len(x) > _MAX_UNROLLED_STATES:
            return transition.T @ x
        sources = x if x.ndim == 1 else x[:, None]
        return reduce(jnp.add, map(jnp.multiply, sources, _append_axes(transition, x)))

    def count_transitions(
        self, source: Array, transition: Array, target: Array, weights: Array
    ) -> Array:
        return transition * ((source * weights[None]) @ target.T)

    def constrain_layout(self, x: Array) -> Array:
        return constrain_row_major(x)

    def is_accurate(self, backward: Array) -> Array:
        return _reduce_states(jnp.minimum, backward) > float(jnp.finfo(backward.dtype).tiny ** 0.4)


class LogSemiring(Semiring):
    """Logarithms of probabilities."""

    one = 0.0

    def from_log(self, logarithms: Array) -> Array:
        return logarithms

    def to_log(self, x: Array) -> Array:
        return x

    def to_probabilities(self, x: Array) -> Array:
        return jnp.exp(x)

    def multiply(self, x: Array, y: Array) -> Array:
        return x + y

    def divide(self, x: Array, y: Array) -> Array:
        return x - jnp.where(y == -jnp.inf, 0, y)

    def sum_states(self, x: Array) -> Array:
        log_scale = compute_log_scale(x)
        return log_scale + safe_log(_reduce_states(jnp.add, jnp.exp(x - log_scale[None])))

    def apply_transition(self, x: Array, transition: Array) -> Array:
        return self.sum_states(x[:, None] + safe_log(_append_axes(transition, x)))

    def count_transitions(
        self, source: Array, transition: Array, target: Array, weights: Array
    ) -> Array:
        terms = source[:, None] + safe_log(transition)[..., None] + target[None]  # (k, k, steps)
        weights = weights[None, None]
        return (jnp.exp(jnp.where(weights > 0, terms, -jnp.inf)) * weights).sum(-1)


class MaxPlusSemiring(LogSemiring):
    """Logarithms of probabilities, with the maximum in place of the sum."""

    def sum_states(self, x: Array) -> Array:
        return _reduce_states(jnp.maximum, x)
