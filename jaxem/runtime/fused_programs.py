"""Choosing a fused kernel, and verifying it against the plain function on first use."""

import warnings
from threading import Lock
from typing import Literal, TypeAlias
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxem.core import hooks
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.core.rows import normalize_rows
from jaxem.core.shape_cache import cache_by_shape
from jaxem.fusion.graph import NotFusableError
from jaxem.fusion.program import DATASET_AXIS, FusedProgram
from jaxem.fusion.tracing import RowFunction
from jaxem.inputs.transfers import download
from jaxem.inputs.tree_utils import index_tree
from jaxem.runtime.compilation import Kernel
from jaxem.runtime.device_profile import get_device_profile

#: The value of the `kernel` option.
KernelOption: TypeAlias = Literal["auto", "xla"]

_SAMPLE_DATASETS, _SAMPLE_ROWS, _SAMPLE_INCOMPLETE_ROWS = 16, 192, 64
# A kernel takes the steps of a sequence one by one, which a scan in parallel chunks does not.
_MAX_SERIAL_STEPS, _MIN_PARALLEL_SEQUENCES = 4096, 1024

_is_verified = WeakKeyDictionary[FusedProgram, bool]()
_lock = Lock()


class KernelWarning(UserWarning):
    """A fused GPU kernel failed its check, so a slower XLA program gave the results."""


def validate_kernel_option(kernel: object) -> None:
    if not isinstance(kernel, str) or kernel not in ("auto", "xla"):
        raise ValueError(f'kernel must be "auto" or "xla", not {kernel!r}.')


def find_program(
    function: RowFunction, model: Model, layout: Layout, tile: Data, kernel: KernelOption
) -> FusedProgram | None:
    """Return the fused program of `function`, if it suits the device and the shape of `tile`."""
    dataset_count, row_count = tile.weights.shape
    if kernel == "xla" or not get_device_profile().has_fused_kernels:
        return None
    is_parallel = row_count <= _MAX_SERIAL_STEPS or dataset_count >= _MIN_PARALLEL_SEQUENCES
    if model.unit != "row" and not (model.unit == "sequence" and is_parallel):
        return None
    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape[2:]), x.dtype), tile)
    with _lock:
        return _build_program(jax.tree_util.Partial(function), model, layout, rows)


@cache_by_shape
def _build_program(
    function: RowFunction, model: Model, layout: Layout, rows: Data
) -> FusedProgram | None:
    row = jax.eval_shape(lambda model, x: index_tree(normalize_rows(model, x), 0), model, rows)
    try:
        return FusedProgram(function, model, layout, row)
    except NotFusableError:
        return None
    except Exception as error:  # a release of JAX may have changed a primitive
        _warn_about_kernel(model, f"failed to trace ({_summarize_error(error)})")
        return None


def verify_program(
    program: FusedProgram, model: Model, tile: Data, positions: ArrayLike, points: ArrayLike
) -> bool:
    """Return whether `program` agrees with its plain function. The first result is kept.

    The comparison uses some rows of the first datasets of ``tile[positions]``, at `points`.
    """
    with _lock:
        if program not in _is_verified:
            try:
                errors = download(_measure_errors(program, model, tile, positions, points))
                failure = "disagrees with the XLA program" if (errors > 1).any() else None
            except Exception as error:  # Mosaic reports a failure by any type of exception
                if "Out of memory" in str(error):
                    raise  # for the executor, which retries with smaller tiles
                failure = f"failed to compile or run ({_summarize_error(error)})"
            if not failure and np.isnan(errors).all():
                return False  # no dataset gave a number to compare, but a later tile may
            _is_verified[program] = not failure
            if failure:
                _warn_about_kernel(model, failure)
        return _is_verified[program]


@Kernel
def _measure_errors(
    program: FusedProgram, model: Model, tile: Data, positions: Array, points: Array
) -> Array:
    """Return each dataset's largest error over its tolerance, or NaN if its results are NaN."""

    def measure_error(data: Data, point: Array) -> Array:
        data = normalize_rows(model, _sample_rows(data))
        eps, total_weight = float(jnp.finfo(point.dtype).eps), data.weights.sum()
        cancellation = hooks.get_term_magnitude(model, data) / total_weight
        tolerance = eps ** (1 / 3) + 1000 * eps * cancellation
        fused = program.run(model, point, program.pack_rows(data), len(data.weights))
        plain = program.function(model, program.layout.unflatten(point), data)

        def compare_arrays(actual: Array, expected: Array) -> tuple[Array, Array]:
            if not jnp.issubdtype(expected.dtype, jnp.floating):
                # Rounding may break a tie between two labels in either direction.
                return 20 * (actual != expected).mean(dtype=point.dtype), (expected >= 0).any()
            is_finite = jnp.isfinite(expected)
            scale = jnp.where(is_finite, abs(expected), 0).max(initial=0)
            scale += 1 if len(data.weights) in expected.shape else total_weight
            errors = jnp.nan_to_num(abs(actual - expected) / (tolerance * scale), nan=jnp.inf)
            errors = jnp.where(is_finite | jnp.isfinite(actual), errors, 0)
            return errors.max(initial=0), is_finite.all()

        pairs = zip(jax.tree.leaves(fused), jax.tree.leaves(plain), strict=True)
        errors, is_defined = zip(*(compare_arrays(*pair) for pair in pairs), strict=True)
        error = jnp.stack(errors).max()
        is_comparable = jnp.stack(is_defined).all() | (error > 1)
        return jnp.where(is_comparable & (total_weight > 0), error, jnp.nan)

    sample = index_tree(tile, positions[:_SAMPLE_DATASETS])
    return jax.vmap(measure_error, axis_name=DATASET_AXIS)(sample, points[:_SAMPLE_DATASETS])


def _sample_rows(data: Data) -> Data:
    """Return the first rows of positive weight, and the first of them that have a missing cell."""
    is_used = data.weights > 0
    is_incomplete = is_used & jnp.isnan(data.values).any(1)
    indices = [
        jnp.flatnonzero(mask, size=size, fill_value=is_used.argmax())
        for mask, size in ((is_used, _SAMPLE_ROWS), (is_incomplete, _SAMPLE_INCOMPLETE_ROWS))
    ]
    return index_tree(data, jnp.concatenate(indices))


def _summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _warn_about_kernel(model: Model, failure: str) -> None:
    warnings.warn(
        f"The fused GPU kernel of {model!r} {failure}, so the slower XLA program runs instead. "
        'The results are not affected. Pass kernel="xla" to skip this check.',
        KernelWarning,
        stacklevel=1,
    )
