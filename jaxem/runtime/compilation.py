"""How the engine's programs are compiled, and in which precision they run."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from os import PathLike
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import numpy as np
from jax import Device
from jax.typing import DTypeLike

from jaxem.core.precision import use_highest_matmul_precision
from jaxem.inputs.transfers import upload
from jaxem.runtime.device_profile import get_current_device, get_device_profile, is_cpu_current

P = ParamSpec("P")
R = TypeVar("R")

_FAST_COMPILATION_MAX_ELEMENTS = 2**14
_uses_fast_compilation = ContextVar("uses_fast_compilation", default=False)
# The legacy emitters compile in two thirds of the time, and run small arrays equally fast.
_LEGACY_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


class Kernel(Generic[R]):
    """`function`, compiled with `jax.jit`. Its array arguments may be NumPy arrays.

    On a CPU, workloads of at most 16,384 elements use optimization level 0 unless
    `always_optimize` is set. See `select_compilation_mode`. On another device, the arguments are
    uploaded to it unless the function `is_sharded` over several. A function that
    `has_large_graph` uses level 1 for larger workloads, which compiles and runs faster on it.
    """

    def __init__(
        self,
        function: Callable[..., R],
        *static_argnames: str,
        always_optimize: bool = False,
        is_sharded: bool = False,
        has_large_graph: bool = False,
    ) -> None:
        def jit(options: dict[str, Any]) -> jax.stages.Wrapped:
            precise = use_highest_matmul_precision(function)
            return jax.jit(precise, static_argnames=static_argnames, compiler_options=options)

        level = {} if always_optimize else {"xla_backend_optimization_level": 0}
        self.optimized = jit({"xla_cpu_prefer_vector_width": 512})  # other devices ignore this
        if has_large_graph:
            self.optimized = jit({**_LEGACY_EMITTERS, "xla_backend_optimization_level": 1})
        self._is_sharded = is_sharded
        self.fast_compiling = jit({**_LEGACY_EMITTERS, **level})

    def __call__(self, *args: object, **kwargs: object) -> R:
        compiled = self.fast_compiling if _uses_fast_compilation.get() else self.optimized
        if not (self._is_sharded or get_device_profile().shares_host_memory):
            args, kwargs = upload((args, kwargs), get_current_device())
        return compiled(*args, **kwargs)


@contextmanager
def select_compilation_mode(workload_elements: int) -> Iterator[None]:
    """Favor compilation speed on a CPU if the workload takes far less time than compiling it."""
    is_small = workload_elements <= _FAST_COMPILATION_MAX_ELEMENTS
    token = _uses_fast_compilation.set(is_small and is_cpu_current())
    try:
        yield
    finally:
        _uses_fast_compilation.reset(token)


@contextmanager
def use_float64_on(device: Device) -> Iterator[None]:
    """Enable float64 and select `device`. JAX's settings are local to a thread."""
    with jax.enable_x64(True), jax.default_device(device):
        yield


def use_float64(function: Callable[P, R]) -> Callable[P, R]:
    """Enable float64 during each call of `function`, and restore JAX's settings afterward."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        # A mesh of the caller would apply to programs whose arguments are on one device.
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        with (
            use_float64_on(get_current_device()),
            jax.set_mesh(None) if has_mesh else nullcontext(),
        ):
            return function(*args, **kwargs)

    return call


def use_precision(dtype: DTypeLike) -> AbstractContextManager[None]:
    """Disable float64 for float32 work, so that no constant in a model can promote it."""
    return jax.enable_x64(dtype == np.float64)


def cache_compilations(directory: str | PathLike[str]) -> None:
    """Store compiled programs on disk, so that a later process does not compile them again.

    This enables JAX's persistent cache for the whole process. Call it before anything compiles.

    Args:
        directory: a path or a URL. Whoever can write to it can run code in this process.
    """
    jax.config.update("jax_compilation_cache_dir", os.path.expanduser(directory))
    # By default JAX skips programs that compile within a second, as most of a fit's do.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
