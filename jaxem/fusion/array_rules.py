"""JAX's array primitives, applied to NumPy object arrays of `Scalar`.

Each rule takes the graph, an `Equation` and the operands. The axis of rows has length 1 here.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from jaxem.core.types import PyTree
from jaxem.fusion.graph import (
    ARITHMETIC,
    COMPARISONS,
    FUNCTIONS,
    Dependence,
    Graph,
    NotFusableError,
    Scalar,
)


class Equation(NamedTuple):
    """One application of a primitive.

    Attributes:
        params: its static parameters.
        shape: of its first result.
        dtype: of its first result.
        operand_dtype: of its first operand, if it has one.
        row_axis: the axis of rows in its first operand, or None.
    """

    name: str
    params: Mapping[str, PyTree]
    shape: tuple[int, ...]
    dtype: np.dtype
    operand_dtype: np.dtype | None
    row_axis: int | None

    def reject_row_axis(self, axes: Sequence[int]) -> None:
        if self.row_axis in axes:
            raise NotFusableError(f"{self.name} is applied along the rows")


Rule = Callable[..., np.ndarray | list[np.ndarray]]


def map_scalars(function: Callable[..., Scalar], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


# Elementwise operations

_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}
_IDENTITIES = {"add": 0, "mul": 1, "max": -np.inf, "min": np.inf, "and": True, "or": False}


def _truncate(graph: Graph, x: Scalar) -> Scalar:
    is_negative = graph.apply("lt", x, 0)
    return graph.apply("select", is_negative, graph.apply("ceil", x), graph.apply("floor", x))


def _raise_to_integer_power(graph: Graph, x: Scalar, exponent: int) -> Scalar:
    if exponent < 0:
        return graph.apply("div", 1, _raise_to_integer_power(graph, x, -exponent))
    if exponent == 0:
        return graph.make_constant(1)
    root = _raise_to_integer_power(graph, x, exponent // 2)
    return graph.apply("mul", graph.apply("mul", root, root), x if exponent % 2 else 1)


def _convert_type(graph: Graph, equation: Equation, x: Scalar) -> Scalar:
    if equation.dtype == bool:
        return x if x.is_boolean else graph.apply("ne", x, 0)
    is_float = jnp.issubdtype(equation.operand_dtype or bool, jnp.floating)
    if not (is_float and jnp.issubdtype(equation.dtype, jnp.integer)):
        return graph.to_number(x)
    limits = np.iinfo(equation.dtype)  # XLA saturates, and converts NaN to 0
    clipped = graph.apply("min", graph.apply("max", x, limits.min), limits.max)
    return graph.apply("select", graph.apply("eq", x, x), _truncate(graph, clipped), 0)


def _divide(graph: Graph, equation: Equation, x: Scalar, y: Scalar) -> Scalar:
    if jnp.issubdtype(equation.dtype, jnp.integer):
        return _truncate(graph, graph.apply("div", x, y))
    if x.dependence | y.dependence == Dependence.PARAMS | Dependence.ROWS:
        # A division takes about ten instructions, and quotients often share their denominator.
        return graph.apply("mul", x, graph.apply("div", 1, y))
    return graph.apply("div", x, y)


def _raise_to_power(graph: Graph, equation: Equation, x: Scalar, y: Scalar) -> Scalar:
    if y.is_constant and y.value % 1 == 0:
        return _raise_to_integer_power(graph, x, int(y.value))
    return graph.apply("sqrt", x) if y.equals(0.5) else graph.apply("pow", x, y)


def _select_case(graph: Graph, equation: Equation, index: Scalar, *cases: Scalar) -> Scalar:
    return select_by_index(graph, index, len(cases), cases.__getitem__)


def select_by_index(
    graph: Graph, index: Scalar, count: int, get_case: Callable[[int], Scalar]
) -> Scalar:
    """Return ``get_case(index)``, with `index` clipped to ``range(count)``."""
    if index.is_constant:
        return get_case(min(max(int(index.value), 0), count - 1))
    result = get_case(0)
    for i in range(1, count):
        is_reached = index if index.is_boolean else graph.apply("ge", index, i)
        result = graph.apply("select", is_reached, get_case(i), result)
    return result


def _apply_logical(graph: Graph, equation: Equation, *operands: Scalar) -> Scalar:
    if equation.dtype != bool:
        raise NotFusableError(f"{equation.name} is applied to integers")
    if equation.name == "xor":
        return graph.apply("ne", *map(graph.to_number, operands))
    return graph.apply(equation.name, *operands)


def _apply_numeric(graph: Graph, equation: Equation, *operands: Scalar) -> Scalar:
    result = graph.apply(equation.name, *map(graph.to_number, operands))
    return _convert_type(graph, equation, result) if equation.dtype == bool else result


def _compute_sign(graph: Graph, equation: Equation, x: Scalar) -> Scalar:
    negative_sign = graph.apply("select", graph.apply("lt", x, 0), -1, x)
    return graph.apply("select", graph.apply("gt", x, 0), 1, negative_sign)


def _compute_logistic(graph: Graph, equation: Equation, x: Scalar) -> Scalar:
    return graph.apply("div", 1, graph.apply("add", 1, graph.apply("exp", graph.apply("neg", x))))


_SCALAR_RULES: dict[str, Callable[..., Scalar]] = {
    **dict.fromkeys((*COMPARISONS, *ARITHMETIC, *FUNCTIONS), _apply_numeric),
    **dict.fromkeys(("and", "or", "not", "xor"), _apply_logical),
    **dict.fromkeys(("copy", "stop_gradient", "layout_constraint"), lambda graph, _, x: x),
    "convert_element_type": _convert_type,
    "div": _divide,
    "pow": _raise_to_power,
    "select_n": _select_case,
    "sign": _compute_sign,
    "logistic": _compute_logistic,
    "add_any": lambda graph, _, x, y: graph.apply("add", x, y),
    "square": lambda graph, _, x: graph.apply("mul", x, x),
    "integer_pow": lambda graph, equation, x: _raise_to_integer_power(
        graph, x, equation.params["y"]
    ),
    "is_finite": lambda graph, _, x: graph.apply("lt", graph.apply("abs", x), np.inf),
    "clamp": lambda graph, _, low, x, high: graph.apply("min", graph.apply("max", x, low), high),
}


def _apply_elementwise(graph: Graph, equation: Equation, *operands: np.ndarray) -> np.ndarray:
    return map_scalars(partial(_SCALAR_RULES[equation.name], graph, equation), *operands)


# Reductions


def reduce_axes(graph: Graph, operation: str, x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    result = np.empty([x.shape[axis] for axis in kept], object)
    for index in np.ndindex(result.shape):
        terms = x.transpose(*kept, *axes)[(*index, ...)].ravel().tolist()
        result[index] = reduce(
            partial(graph.apply, operation), terms or [graph.make_constant(_IDENTITIES[operation])]
        )
    return result


def _reduce(graph: Graph, equation: Equation, x: np.ndarray) -> np.ndarray:
    operation = _REDUCTIONS[equation.name.removeprefix("reduce_")]
    return reduce_axes(graph, operation, x, equation.params["axes"])


def _find_extremum(graph: Graph, equation: Equation, x: np.ndarray) -> np.ndarray:
    """Return the index of the first NaN, or else of the first extremum, as `argmax` does."""
    apply, comparison = graph.apply, "gt" if equation.name == "argmax" else "lt"
    rows, result = np.moveaxis(x, equation.params["axes"][0], -1), np.empty(equation.shape, object)
    for index in np.ndindex(equation.shape):
        best, *others = map(graph.to_number, rows[index])
        best_index = graph.make_constant(0)
        for i, other in enumerate(others, 1):
            is_first_nan = apply("and", apply("ne", other, other), apply("eq", best, best))
            is_better = apply("or", apply(comparison, other, best), is_first_nan)
            best = apply("select", is_better, other, best)
            best_index = apply("select", is_better, i, best_index)
        result[index] = best_index
    return result


def _accumulate(graph: Graph, equation: Equation, x: np.ndarray) -> np.ndarray:
    axis, operation = equation.params["axis"], _REDUCTIONS[equation.name.removeprefix("cum")]
    equation.reject_row_axis([axis])
    flipped_axes = (axis,) if equation.params["reverse"] else ()
    function = np.frompyfunc(partial(graph.apply, operation), 2, 1)
    return np.flip(function.accumulate(np.flip(x, flipped_axes), axis), flipped_axes)


def _contract(graph: Graph, equation: Equation, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    def arrange_axes(x: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        return map_scalars(graph.to_number, x).transpose(*batch, *free, *summed).reshape(sizes)

    left, right = map(arrange_axes, (left, right), *equation.params["dimension_numbers"])
    terms = map_scalars(partial(graph.apply, "mul"), left[:, :, None], right[:, None])
    return reduce_axes(graph, "add", terms, [3]).reshape(equation.shape)


# Rearrangements


def _reshape(graph: Graph, equation: Equation, x: np.ndarray) -> np.ndarray:
    return x.transpose(equation.params.get("dimensions") or range(x.ndim)).reshape(equation.shape)


def _broadcast(graph: Graph, equation: Equation, x: np.ndarray) -> np.ndarray:
    sizes = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    expanded = x.reshape([sizes.get(axis, 1) for axis in range(len(equation.shape))])
    return np.broadcast_to(expanded, equation.shape)


def _slice(graph: Graph, equation: Equation, x: np.ndarray) -> np.ndarray:
    params = equation.params
    strides = params["strides"] or [1] * x.ndim
    slices = list(map(slice, params["start_indices"], params["limit_indices"], strides))
    if equation.row_axis is not None:
        slices[equation.row_axis] = slice(None)
    return np.asarray(x[tuple(slices)], object)


def _reverse(graph: Graph, equation: Equation, x: np.ndarray) -> np.ndarray:
    equation.reject_row_axis(equation.params["dimensions"])
    return np.flip(x, equation.params["dimensions"])


def _pad(graph: Graph, equation: Equation, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
    padding = equation.params["padding_config"]
    equation.reject_row_axis([axis for axis, amounts in enumerate(padding) if any(amounts)])
    result = np.full(equation.shape, fill.item(), object)
    for index in np.ndindex(x.shape):
        target = tuple(low + i * (gap + 1) for i, (low, _, gap) in zip(index, padding, strict=True))
        if all(0 <= i < size for i, size in zip(target, result.shape, strict=True)):
            result[target] = x[index]
    return result


def _split(graph: Graph, equation: Equation, x: np.ndarray) -> list[np.ndarray]:
    equation.reject_row_axis([equation.params["axis"]])
    return np.split(x, np.cumsum(equation.params["sizes"])[:-1], equation.params["axis"])


def _unstack(graph: Graph, equation: Equation, x: np.ndarray) -> list[np.ndarray]:
    moved = np.moveaxis(x, equation.params["axis"], 0)
    return [moved[i, ...] for i in range(len(moved))]


def _make_iota(graph: Graph, equation: Equation) -> np.ndarray:
    indices = np.indices(equation.shape)[equation.params["dimension"]]
    return map_scalars(graph.make_constant, indices)


# Indexing. An index that is not constant selects among all the entries that it could address.


def _read_window(
    graph: Graph,
    x: np.ndarray,
    starts: Mapping[int, Scalar],
    offsets: Sequence[int],
    window_shape: Sequence[int],
) -> Scalar:
    """Return the entry at `offsets` in the window at `starts`, which is clipped to fit in `x`."""
    if not starts:
        return x[tuple(offsets)]
    (axis, start), *others = starts.items()

    def get_case(shift: int) -> Scalar:
        shifted = [*offsets[:axis], offsets[axis] + shift, *offsets[axis + 1 :]]
        return _read_window(graph, x, dict(others), shifted, window_shape)

    return select_by_index(graph, start, x.shape[axis] - window_shape[axis] + 1, get_case)


def _slice_dynamically(
    graph: Graph, equation: Equation, x: np.ndarray, *start_indices: np.ndarray
) -> np.ndarray:
    starts = {axis: start.item() for axis, start in enumerate(start_indices)}
    result = np.empty(equation.shape, object)
    for index in np.ndindex(equation.shape):
        result[index] = _read_window(graph, x, starts, index, equation.shape)
    return result


def _iterate_windows(
    equation: Equation, x: np.ndarray, indices: np.ndarray, shape: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], dict[int, Scalar], list[int]]]:
    """Yield each index into a gather's result or a scatter's updates, with its window in `x`."""
    dimensions = equation.params["dimension_numbers"]
    window_axes, collapsed_axes, indexed_axes, batch_axes, index_batch_axes = dimensions
    kept_axes = [axis for axis in range(x.ndim) if axis not in (*collapsed_axes, *batch_axes)]
    for index in np.ndindex(shape):
        batch_index = tuple(i for axis, i in enumerate(index) if axis not in window_axes)
        offsets = {a: index[b] for a, b in zip(kept_axes, window_axes, strict=True)}
        offsets |= {a: batch_index[b] for a, b in zip(batch_axes, index_batch_axes, strict=True)}
        starts = dict(zip(indexed_axes, indices[batch_index], strict=True))
        yield index, starts, [offsets.get(axis, 0) for axis in range(x.ndim)]


def _gather(graph: Graph, equation: Equation, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    slice_sizes = equation.params["slice_sizes"]
    equation.reject_row_axis([axis for axis, size in enumerate(slice_sizes) if size == 1])
    result, sizes = np.empty(equation.shape, object), list(map(min, slice_sizes, x.shape))
    for index, starts, offsets in _iterate_windows(equation, x, indices, equation.shape):
        value = _read_window(graph, x, starts, offsets, sizes)
        if equation.params["mode"] == GatherScatterMode.FILL_OR_DROP:
            for axis, start in starts.items():
                is_above = graph.apply("gt", start, x.shape[axis] - sizes[axis])
                is_outside = graph.apply("or", graph.apply("lt", start, 0), is_above)
                value = graph.apply("select", is_outside, equation.params["fill_value"], value)
        result[index] = value
    return result


def _scatter(
    graph: Graph, equation: Equation, x: np.ndarray, indices: np.ndarray, updates: np.ndarray
) -> np.ndarray:
    _, collapsed_axes, indexed_axes, *_ = equation.params["dimension_numbers"]
    if equation.params["mode"] == GatherScatterMode.CLIP or set(indexed_axes) - set(collapsed_axes):
        raise NotFusableError("a scatter clips its indices, or updates a slice")
    equation.reject_row_axis(indexed_axes)
    result = x.copy()
    for index, starts, offsets in _iterate_windows(equation, x, indices, updates.shape):
        for values in itertools.product(*(range(x.shape[axis]) for axis in starts)):
            is_target, target = graph.make_constant(True), list(offsets)
            for (axis, start), value in zip(starts.items(), values, strict=True):
                is_target = graph.apply("and", is_target, graph.apply("eq", start, value))
                target[axis] = value
            old, new = result[tuple(target)], updates[index]
            if operation := equation.name.partition("-")[2]:
                new = graph.apply(operation, old, new)
            result[tuple(target)] = graph.apply("select", is_target, new, old)
    return result


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SCALAR_RULES, _apply_elementwise),
    **{f"reduce_{name}": _reduce for name in _REDUCTIONS},
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin"), _accumulate),
    **dict.fromkeys(("argmax", "argmin"), _find_extremum),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-mul"), _scatter),
    "dot_general": _contract,
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "rev": _reverse,
    "pad": _pad,
    "split": _split,
    "unstack": _unstack,
    "iota": _make_iota,
    "dynamic_slice": _slice_dynamically,
    "gather": _gather,
    "squeeze": lambda graph, equation, x: x.reshape(equation.shape),
    "transpose": lambda graph, equation, x: x.transpose(equation.params["permutation"]),
    "tile": lambda graph, equation, x: np.tile(x, equation.params["reps"]),
    "stack": lambda graph, equation, *parts: np.stack(parts, equation.params["axis"]),
    "concatenate": lambda graph, equation, *parts: np.concatenate(
        parts, equation.params["dimension"]
    ),
}
