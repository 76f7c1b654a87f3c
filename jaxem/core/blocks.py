"""Splitting a dataset into blocks of rows whose intermediate arrays stay in cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr

from jaxem.core.data import Data
from jaxem.core.kernel_config import KernelConfig
from jaxem.core.model import Model, is_grouped
from jaxem.core.params import Layout, Params
from jaxem.core.rows import fill_zero_weight_rows, get_group_order, sort_by_group
from jaxem.core.shape_cache import cache_by_shape

R = TypeVar("R")

PROBE_ROW_COUNT = 1009  # a prime, which distinguishes the axis of rows from every other axis


def get_row_width(model: Model, layout: Layout, data: Data) -> int:
    """Return the number of elements that one row has in the widest array of the E step."""
    if model.unit == "dataset":
        return data.values.shape[1]
    return _trace_row_width(model, layout, _make_probe(data))


def get_start_width(model: Model, data: Data) -> int:
    """Return the number of elements that one row has in the widest array of `init`."""
    return _trace_width(lambda x, rows: x.init(jax.random.key(0), rows), model, _make_probe(data))


def _make_probe(data: Data) -> Data:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((PROBE_ROW_COUNT, *x.shape[1:]), x.dtype), data
    )


@cache_by_shape
def _trace_row_width(model: Model, layout: Layout, probe: Data) -> int:
    def e_step(model: Model, block: Data) -> object:
        return model.e_step(layout.unflatten(jnp.zeros(layout.size)), block)

    return _trace_width(e_step, model, probe)


def _trace_width(function: Callable[[Model, Data], object], model: Model, probe: Data) -> int:
    def call_with_groups(model: Model, block: Data) -> object:
        if is_grouped(model):
            block = replace(block, groups=jnp.zeros(PROBE_ROW_COUNT, "int32"), max_group_count=16)
        return function(model, block)

    sizes = _iterate_array_sizes(jax.make_jaxpr(call_with_groups)(model, probe).jaxpr)
    return max(size // PROBE_ROW_COUNT for size in sizes if size % PROBE_ROW_COUNT == 0)


def _iterate_array_sizes(jaxpr: Jaxpr) -> Iterator[int]:
    outputs = [variable for equation in jaxpr.eqns for variable in equation.outvars]
    yield from (getattr(variable.aval, "size", 0) for variable in [*jaxpr.invars, *outputs])
    for equation in jaxpr.eqns:
        if (inner := equation.params.get("jaxpr")) is not None:
            yield from _iterate_array_sizes(getattr(inner, "jaxpr", inner))


def _choose_block_rows(row_count: int, row_width: int, config: KernelConfig) -> int:
    def get_max_rows(elements: int) -> int:
        return min(config.max_block_rows, 1 << max(elements // row_width, 64).bit_length() - 1)

    # A single block may be larger, because its features are computed only once.
    if row_count <= get_max_rows(config.block_elements):
        return row_count
    block_count = math.ceil(row_count / get_max_rows(config.block_elements // 4))
    return 16 * math.ceil(row_count / block_count / 16)


def pad_rows(data: Data, multiple: int) -> Data:
    """Append zero-weight copies of the last row, up to a multiple of `multiple` rows."""
    if not (padding := -len(data.weights) % multiple):
        return data

    def pad_array(array: Array) -> Array:
        return jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1), "edge")

    return replace(jax.tree.map(pad_array, data), weights=jnp.pad(data.weights, (0, padding)))


def split_into_blocks(model: Model, layout: Layout, data: Data) -> Data:
    """Give every array the axes (blocks, rows, ...), padded with zero-weight copies of a row."""
    block_rows = row_count = len(data.weights)
    if model.unit == "row":
        row_width = get_row_width(model, layout, data)
        block_rows = _choose_block_rows(row_count, row_width, data.kernel_config)
    data = pad_rows(data, block_rows)
    shape = len(data.weights) // block_rows, block_rows  # -1 is undefined if an axis has length 0
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), data)


def map_rows(model: Model, params: Params, data: Data, function: Callable[[Params, Data], R]) -> R:
    """Return the unweighted (rows, ...) results of `function`, computed block by block.

    For a grouped model, a zero-weight row is left out of its group and gets NaN or -1.
    """
    if is_grouped(model):
        order = get_group_order(data)
        data = sort_by_group(fill_zero_weight_rows(data), order)

        def restore_order(result: Array) -> Array:
            is_used = (data.weights > 0).reshape(-1, *[1] * (result.ndim - 1))
            result = jnp.where(is_used, result, jnp.nan if result.dtype.kind == "f" else -1)
            return result.at[order].set(result, unique_indices=True)

        return jax.tree.map(restore_order, function(params, data))
    blocks = split_into_blocks(model, Layout.from_params(params), data)
    blocks = replace(blocks, weights=jnp.ones_like(blocks.weights))
    results = jax.lax.map(lambda block: function(params, block), blocks)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(data.weights)], results)
