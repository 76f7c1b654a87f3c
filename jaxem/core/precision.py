"""Control of floating-point precision."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

P = ParamSpec("P")
T = TypeVar("T")


def use_highest_matmul_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Keep float32 matrix products in float32. NVIDIA GPUs round them to TF32 by default."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return call


def cast_floats(tree: T, dtype: DTypeLike) -> T:
    """Return `tree` with its floating-point leaves in `dtype`."""

    def cast_leaf(leaf: ArrayLike) -> Array:
        array = jnp.asarray(leaf)
        return array.astype(dtype if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype)

    return jax.tree.map(cast_leaf, tree)
