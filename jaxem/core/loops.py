"""Short loops, whose best form depends on the device."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
from jax import Array

T = TypeVar("T")

_MAX_GPU_UNROLLED_STEPS = 16


def run_short_loop(step_count: int, step: Callable[[Array, T], T], state: T) -> T:
    """Return ``lax.fori_loop(0, step_count, step, state)``, unrolled on a GPU.

    There each step of a loop launches several kernels. A CPU compiles and runs the loop faster.
    """
    loop = partial(jax.lax.fori_loop, 0, step_count, step)
    if step_count > _MAX_GPU_UNROLLED_STEPS:
        return loop(state)
    return jax.lax.platform_dependent(state, cpu=loop, default=partial(loop, unroll=True))
