"""A cache for functions whose results depend only on the shapes of their arguments."""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import TypeVar

import jax
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

R = TypeVar("R")


def cache_by_shape(function: Callable[..., R]) -> Callable[..., R]:
    """Call `function` with the abstract values of its pytree arguments, and cache the result."""

    @lru_cache(maxsize=256)
    def call_abstractly(
        structure: PyTreeDef, signatures: tuple[tuple[tuple[int, ...], DTypeLike], ...], x64: bool
    ) -> R:
        leaves = [
            jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
            for shape, dtype in signatures
        ]
        return function(*jax.tree.unflatten(structure, leaves))

    @wraps(function)
    def call(*arguments: object) -> R:
        leaves, structure = jax.tree.flatten(arguments)
        signatures: list[tuple[tuple[int, ...], Hashable]] = [
            (getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves
        ]
        return call_abstractly(structure, tuple(signatures), jax.enable_x64.value)

    return call
