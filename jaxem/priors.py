"""Conjugate priors, for ``fit(model, data, prior={field: ...})``.

Hyperparameters are broadcast to the shape of their field, so one prior can apply to every
component. Each prior must have a mode, because the fit is the mode of the posterior.
"""

from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxem.core.prior import Conjugate, parse_hyperparameter
from jaxem.core.types import NumpyOrJaxArray

__all__ = ["Beta", "Conjugate", "Dirichlet", "Gamma", "InverseWishart"]


class Beta(Conjugate):
    """A prior for a probability p, with density proportional to ``p^(a - 1) (1 - p)^(b - 1)``.

    Args:
        a: 1 plus the number of prior successes.
        b: 1 plus the number of prior failures.
    """

    name = "Beta"

    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        self.a = parse_hyperparameter("a", a, minimum=1)
        self.b = parse_hyperparameter("b", b, minimum=1)

    def get_mode_and_rows(self, shape: tuple[int, ...]) -> tuple[NumpyOrJaxArray, NumpyOrJaxArray]:
        a, b = _broadcast_floats(self.a, self.b)
        return _compute_mode_and_rows(a - 1, a + b - 2)


class Dirichlet(Conjugate):
    """A prior for a simplex p, with density proportional to ``prod(p^(concentration - 1))``.

    Args:
        concentration: 1 plus the prior count: one number for all entries, or one for each.
    """

    name = "Dirichlet"

    def __init__(self, concentration: ArrayLike) -> None:
        self.concentration = parse_hyperparameter("concentration", concentration, minimum=1)

    def get_mode_and_rows(self, shape: tuple[int, ...]) -> tuple[NumpyOrJaxArray, NumpyOrJaxArray]:
        counts = _get_namespace(self.concentration).broadcast_to(self.concentration - 1, shape)
        return _compute_mode_and_rows(counts, counts.sum(-1, keepdims=True))


class Gamma(Conjugate):
    """A prior for an event rate λ, with density proportional to ``λ^(shape - 1) exp(-rate λ)``.

    Args:
        shape: 1 plus the number of prior events.
        rate: the prior exposure, which must be positive.
    """

    name = "Gamma"

    def __init__(self, shape: ArrayLike, rate: ArrayLike) -> None:
        self.shape = parse_hyperparameter("shape", shape, minimum=1)
        self.rate = parse_hyperparameter("rate", rate, minimum=1e-300)

    def get_mode_and_rows(self, shape: tuple[int, ...]) -> tuple[NumpyOrJaxArray, NumpyOrJaxArray]:
        return _compute_mode_and_rows(self.shape - 1, self.rate)


class InverseWishart(Conjugate):
    """A prior for a (d, d) covariance matrix, with mode ``scale / (df + d + 1)``.

    Args:
        df: the degrees of freedom.
        scale: the (d, d) scale matrix.
    """

    name = "InverseWishart"

    def __init__(self, df: float, scale: ArrayLike) -> None:
        self.df = parse_hyperparameter("df", df, minimum=0).reshape(())
        self.scale = parse_hyperparameter("scale", scale)

    def get_mode_and_rows(self, shape: tuple[int, ...]) -> tuple[NumpyOrJaxArray, NumpyOrJaxArray]:
        return _compute_mode_and_rows(self.scale, self.df + shape[-1] + 1)


def _get_namespace(*arrays: NumpyOrJaxArray) -> ModuleType:
    """Return NumPy unless an array belongs to JAX, so that validation compiles nothing."""
    return jnp if any(isinstance(array, Array) for array in arrays) else np


def _broadcast_floats(*arrays: NumpyOrJaxArray) -> list[NumpyOrJaxArray]:
    xp = _get_namespace(*arrays)
    return list(xp.broadcast_arrays(*(xp.asarray(array, float) for array in arrays)))


def _compute_mode_and_rows(
    total: NumpyOrJaxArray, rows: NumpyOrJaxArray
) -> tuple[NumpyOrJaxArray, NumpyOrJaxArray]:
    """Return the mean and the number of `rows` pseudo-observations whose sum is `total`."""
    total, rows = _broadcast_floats(total, rows)
    return total / _get_namespace(rows).where(rows == 0, 1, rows), rows
