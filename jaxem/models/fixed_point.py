"""An arbitrary fixed-point map and its objective, for studies of accelerators."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxem.core.data import Data
from jaxem.core.domains import Real
from jaxem.core.model import Model
from jaxem.core.params import Params as BaseParams


class FixedPoint(Model):
    """The iteration ``x = update(x, values)``, which never lowers ``objective(x, values)``.

    This is the form in which Varadhan and Roland (2008) accelerate EM. `values` is the dataset as
    (rows, columns); pass None as the data if there is none. The model has no Q, so it supports
    neither information matrices nor `fixed`.

    Args:
        update: the map, which returns an array shaped like `x`.
        objective: the scalar that replaces the log-likelihood. It should be NaN for an invalid `x`.
        start: the initial `x`.
    """

    class Params(BaseParams):
        """The parameters of `FixedPoint`.

        Attributes:
            x: the iterate, shaped like `start`.
        """

        x: Real

    unit = "dataset"

    def __init__(
        self,
        update: Callable[[Array, Array], Array],
        objective: Callable[[Array, Array], Array],
        start: ArrayLike,
    ) -> None:
        self.update, self.objective = update, objective
        self.start = start if isinstance(start, Array) else np.array(start, float)

    def init(self, key: Array, data: Data) -> Params:
        return self.Params(jnp.asarray(self.start, float))

    def e_step(self, params: Params, data: Data) -> tuple[Array, Array]:
        """Return the next iterate as the statistics, and the objective."""
        return self.update(params.x, data.values), self.objective(params.x, data.values)

    def m_step(self, stats: Array, previous: Params) -> Params:
        return self.Params(stats)
