"""The distribution that has all its probability at one point."""

from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxem.core.data import Data
from jaxem.core.domains import Real
from jaxem.core.params import Params as BaseParams
from jaxem.core.types import ValidationRule
from jaxem.families.constant import ConstantFamily, align_setting, parse_setting


class PointMass(ConstantFamily):
    """x = value with probability 1, in every observed column.

    In a mixture with a count family it gives zero inflation (Lambert, 1992). With a continuous
    family it gives a hurdle model (Cragg, 1971), in which a row at `value` has responsibility 1.

    Args:
        value: one number, or one for each column.

    Parameter fields:
        value: (d,), which is never fitted.
    """

    class Params(BaseParams):
        value: Real

    measure = "atom"

    def __init__(self, value: ArrayLike = 0) -> None:
        self.value = parse_setting("value", value)

    def infer(self, params: Params, data: Data) -> tuple[Array, None]:
        x = data.values  # (rows, d)
        is_at_value = ((x == jnp.atleast_2d(params.value)) | jnp.isnan(x)).all(1)
        return jnp.where(is_at_value, 0, -jnp.inf).astype(x.dtype), None

    def start(self, data: Data, groups: Array) -> Params:
        return self.Params(jnp.broadcast_to(self.value, (len(groups), data.values.shape[1])))

    def sample(self, key: Array, params: Params, n: int, **arrays: Array) -> Array:
        return jnp.broadcast_to(params.value, (n, len(params.value)))

    @property
    def known(self) -> Mapping[str, np.ndarray]:
        return {"value": self.value}

    def check(self, data: Data) -> Iterable[ValidationRule]:
        x, value = data.values, align_setting("value", self.value, data)
        message = "a PointMass takes only its value. Mix it with another family"
        yield (x == x) & (x != value), message
