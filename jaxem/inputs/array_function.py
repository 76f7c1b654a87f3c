"""Functions that are written once for NumPy and JAX, and run where their arrays are."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.inputs.transfers import find_device, is_jax_array, upload
from jaxem.inputs.tree_utils import index_tree

P = ParamSpec("P")
R = TypeVar("R")


def get_namespace(*trees: object) -> ModuleType:
    """Return `jax.numpy` if any leaf of `trees` is a JAX array, and otherwise `numpy`."""
    return jnp if any(map(is_jax_array, jax.tree.leaves(trees))) else np


def array_function(*static_argnames: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function run compiled on the device that holds any of its arguments.

    If no device does, the function is called directly, and nothing is compiled.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        compiled = jax.jit(function, static_argnames=static_argnames)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if (device := find_device((args, kwargs))) is None:
                return function(*args, **kwargs)
            args, kwargs = upload((args, kwargs), device)
            return compiled(*args, **kwargs)

        return call

    return decorate


#: Returns ``array[indices]`` for each array of a pytree, where that array is.
take_rows = array_function()(index_tree)
