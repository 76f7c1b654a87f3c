"""Translating the jaxpr of a function of (model, point, data) into a graph of scalars.

An array that depends only on the parameters stays a JAX array, so it may come from any operation.
Every other array becomes a NumPy object array of `Scalar`, which describes one row.

A model whose rows are independent is traced on one row, and its results are summed. A sequence
model is traced on a number of rows that identifies their axis. Along that axis it may sum, scan,
and drop or add one row at either end.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.tree_util import PyTreeDef

from jaxem.core.blocks import PROBE_ROW_COUNT
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.params import Layout, Params
from jaxem.fusion.array_rules import RULES, Equation, map_scalars, select_by_index
from jaxem.fusion.graph import UNFOLDED_FUNCTIONS, Dependence, Graph, NotFusableError, Scalar

#: Maps a model, its parameters and a dataset to a pytree of sums or of (rows, ...) arrays.
RowFunction = Callable[[Model, Params, Data], object]

#: A JAX array that depends only on the parameters, or an object array of `Scalar`.
Value = Array | np.ndarray

_MAX_ARRAY_SIZE = 4096  # scalars for each row
_CALLED_JAXPRS = {
    **dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


class Result(NamedTuple):
    """One array that the function returns. Its `row_axis` is None if it has no axis of rows."""

    scalars: np.ndarray
    dtype: np.dtype
    row_axis: int | None


class Trace(NamedTuple):
    """A function as a graph.

    Attributes:
        graph: its "cell" inputs number the entries of one row over all arrays of the data, and its
            "parameter" inputs number the entries of the arrays that `prologue` returns.
        prologue: takes the leaves of the model, and the point.
        results: the leaves of the function's result.
        structure: the structure of that result.
    """

    graph: Graph
    prologue: ClosedJaxpr
    results: list[Result]
    structure: PyTreeDef


def trace_function(function: RowFunction, model: Model, layout: Layout, row: Data) -> Trace:
    """Return the graph of `function`. The arrays of `model` and of one `row` may be abstract."""
    is_sequence = model.unit == "sequence"
    row_count = PROBE_ROW_COUNT if is_sequence else 1
    probe = jax.tree.map(lambda x: jax.ShapeDtypeStruct((row_count, *x.shape), x.dtype), row)
    probe = replace(probe, kernel_config=replace(row.kernel_config, scan_unroll=1))
    point = jax.ShapeDtypeStruct((layout.size,), row.weights.dtype)

    def apply_function(model: Model, point: Array, data: Data) -> object:
        return function(model, layout.unflatten(point), data)

    try:
        jaxpr, shapes = jax.make_jaxpr(apply_function, return_shape=True)(model, point, probe)
    except (TypeError, ValueError, IndexError) as error:  # `squeeze` may remove the axis of rows
        raise NotFusableError(f"the function fails on {row_count} rows") from error
    interpreter, results = _Interpreter((row_count, row_count - 1) * is_sequence), list[Result]()
    graph = interpreter.graph

    def run_prologue(*parameters: Array) -> list[Array]:
        cells = interpreter.make_cells(jax.tree.leaves(row))
        outputs = interpreter.evaluate_jaxpr(jaxpr, [*parameters, *cells])
        for output, shape in zip(outputs, jax.tree.leaves(shapes), strict=True):
            scalars = interpreter.to_scalars(output)
            if not is_sequence:
                scalars = map_scalars(partial(_sum_term, graph), scalars)
            results.append(Result(scalars, shape.dtype, interpreter.find_row_axis(shape.shape)))
        return interpreter.parameter_arrays

    prologue = jax.make_jaxpr(run_prologue)(*jax.tree.leaves(model), point)
    return Trace(graph, prologue, results, jax.tree.structure(shapes))


def _sum_term(graph: Graph, term: Scalar) -> Scalar:
    if Dependence.ROWS not in term.dependence and not term.equals(0):
        raise NotFusableError("a statistic is not a sum over the rows")
    return graph.make_sum(graph.to_number(term))


def _get_shape(variable: Var | Literal) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _get_dtype(variable: Var | Literal) -> np.dtype:
    return getattr(variable.aval, "dtype", np.dtype(bool))


def _to_objects(scalars: Sequence[Scalar], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(scalars, object, len(scalars)).reshape(shape)


def _has_variables(value: Value) -> bool:
    return isinstance(value, np.ndarray) and not all(x.is_constant for x in value.flat)


class _Interpreter:
    """Evaluates jaxprs on `Value`s. An axis whose length is in `row_counts` is the axis of rows."""

    def __init__(self, row_counts: tuple[int, ...]) -> None:
        self.graph, self._row_counts = Graph(), row_counts
        self.parameter_arrays: list[Array] = []
        self._parameter_scalars: dict[int, np.ndarray] = {}  # by the identity of the array

    # Values

    def find_row_axis(self, shape: tuple[int, ...]) -> int | None:
        return next((axis for axis, size in enumerate(shape) if size in self._row_counts), None)

    def _get_row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        axis = self.find_row_axis(shape)
        row_shape = shape if axis is None else (*shape[:axis], 1, *shape[axis + 1 :])
        if (
            max(row_shape, default=0) > PROBE_ROW_COUNT // 2
            or math.prod(row_shape) > _MAX_ARRAY_SIZE
        ):
            raise NotFusableError(f"an array of shape {shape} is too large")
        return row_shape

    def make_cells(self, row_arrays: Sequence[jax.ShapeDtypeStruct]) -> list[np.ndarray]:
        cells, offset = [], 0
        for array in row_arrays:
            cells.append(self._make_inputs("cell", Dependence.ROWS, offset, array)[None])
            offset += array.size
        return cells

    def _make_inputs(
        self, kind: str, dependence: Dependence, offset: int, array: Array | jax.ShapeDtypeStruct
    ) -> np.ndarray:
        if self._get_row_shape(array.shape) != array.shape:
            raise NotFusableError(f"an input of shape {array.shape} is too large")
        is_boolean = array.dtype == bool
        scalars = [
            self.graph.make_node(kind, dependence, (), offset + i, is_boolean)
            for i in range(array.size)
        ]
        return _to_objects(scalars, array.shape)

    def to_scalars(self, value: Value) -> np.ndarray:
        if isinstance(value, np.ndarray):
            return value
        if id(value) not in self._parameter_scalars:
            offset = sum(array.size for array in self.parameter_arrays)
            scalars = self._make_inputs("parameter", Dependence.PARAMS, offset, value)
            self._parameter_scalars[id(value)] = scalars
            self.parameter_arrays.append(value)
        return self._parameter_scalars[id(value)]

    def _read_constant(self, constant: Array | np.ndarray) -> Value:
        if isinstance(constant, jax.Array) or np.size(constant) > PROBE_ROW_COUNT // 2:
            return jnp.asarray(constant)
        return map_scalars(self.graph.make_constant, np.asarray(constant))

    # Equations

    def evaluate_jaxpr(self, closed: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)  # `checkpoint` holds a jaxpr that is not closed
        constants = map(self._read_constant, getattr(closed, "consts", ()))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read_value(variable: Var | Literal) -> Value:
            if isinstance(variable, Literal):
                return self._read_constant(np.asarray(variable.val, _get_dtype(variable)))
            return values[variable]

        for equation in jaxpr.eqns:
            results = self._evaluate_equation(equation, list(map(read_value, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_value, jaxpr.outvars))

    def _evaluate_equation(self, equation: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLED_JAXPRS:
            return self.evaluate_jaxpr(params[_CALLED_JAXPRS[name]], operands)
        if name == "platform_index":
            platforms = params["platforms"]
            index = next(i for i, x in enumerate(platforms) if x is None or "cuda" in x)
            return [self._read_constant(np.array(index))]
        if name == "cond" and isinstance(operands[0], np.ndarray):
            return self._evaluate_branches(params["branches"], operands[0].item(), operands[1:])
        shapes = [_get_shape(x) for x in (*equation.invars, *equation.outvars)]
        has_rows = any(self.find_row_axis(shape) is not None for shape in shapes)
        if not has_rows and not any(map(_has_variables, operands)):
            is_constant = all(isinstance(x, np.ndarray) for x in operands)
            if not is_constant or name not in RULES or name in UNFOLDED_FUNCTIONS:
                return self._bind_primitive(equation, operands)
        if name == "cond":
            index = self.to_scalars(operands[0]).item()
            return self._evaluate_branches(params["branches"], index, operands[1:])
        if name == "scan":
            return self._evaluate_scan(equation, operands)
        if name not in RULES:
            raise NotFusableError(f"the primitive {name} is not supported")
        scalars = list(map(self.to_scalars, operands))
        results = self._apply_rule(equation, scalars)
        return self._apply_along_rows(equation, scalars, results) if has_rows else results

    def _bind_primitive(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        """Apply an equation whose operands are constants or depend only on the parameters."""
        arrays = [
            np.array([x.value for x in value.flat], _get_dtype(variable)).reshape(value.shape)
            if isinstance(value, np.ndarray)
            else value
            for value, variable in zip(operands, equation.invars, strict=True)
        ]
        primitive = equation.primitive
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
        return results if primitive.multiple_results else [results]

    def _apply_rule(self, equation: JaxprEqn, operands: list[np.ndarray]) -> list[np.ndarray]:
        result, first = equation.outvars[0], next(iter(equation.invars), None)
        summary = Equation(
            name=equation.primitive.name,
            params=equation.params,
            shape=self._get_row_shape(_get_shape(result)),
            dtype=_get_dtype(result),
            operand_dtype=None if first is None else _get_dtype(first),
            row_axis=None if first is None else self.find_row_axis(_get_shape(first)),
        )
        results = RULES[summary.name](self.graph, summary, *operands)
        return results if isinstance(results, list) else [results]

    def _evaluate_branches(
        self, branches: Sequence[ClosedJaxpr], index: Scalar, operands: list[Value]
    ) -> Sequence[Value]:
        if index.is_constant:
            return self.evaluate_jaxpr(branches[int(index.value)], operands)

        def select_branch(*cases: Scalar) -> Scalar:
            return select_by_index(self.graph, index, len(cases), cases.__getitem__)

        results = [self.evaluate_jaxpr(branch, operands) for branch in branches]
        return [
            map_scalars(select_branch, *map(self.to_scalars, cases))
            for cases in zip(*results, strict=True)
        ]

    def _evaluate_scan(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        """A scan along the rows becomes a `Recurrence`. Any other scan is unrolled."""
        body, length, is_reverse = (equation.params[x] for x in ("jaxpr", "length", "reverse"))
        outputs = zip(equation.outvars, body.out_avals, strict=True)
        inputs = zip(equation.invars, body.in_avals, strict=True)
        state_count = sum(_get_shape(x) == inner.shape for x, inner in outputs)
        unscanned_count = sum(_get_shape(x) == inner.shape for x, inner in inputs)
        constants = operands[: unscanned_count - state_count]
        states = operands[len(constants) : unscanned_count]
        sequences = list(map(self.to_scalars, operands[unscanned_count:]))

        def run_step(index: int, states: list[Value]) -> tuple[list[Value], list[np.ndarray]]:
            arguments = [*constants, *states, *(x[index, ...] for x in sequences)]
            results = self.evaluate_jaxpr(body, arguments)
            return results[:state_count], list(map(self.to_scalars, results[state_count:]))

        if length not in self._row_counts:
            if not 0 < length <= PROBE_ROW_COUNT // 2:
                raise NotFusableError(f"a scan has {length} steps")
            steps = {}
            for index in range(length)[:: -1 if is_reverse else 1]:
                states, steps[index] = run_step(index, states)
            stacked = zip(*(steps[index] for index in range(length)), strict=True)
            return [*states, *map(np.stack, stacked)]

        if length != self._row_counts[0]:
            raise NotFusableError("a scan omits a row")
        initial = list(map(self.to_scalars, states))
        recurrence = self.graph.make_recurrence([x for a in initial for x in a.flat], is_reverse)
        parts = np.split(_to_objects(recurrence.states, [-1]), np.cumsum([x.size for x in initial]))
        states, step_outputs = run_step(
            0, [x.reshape(a.shape) for a, x in zip(initial, parts, strict=False)]
        )
        recurrence.updates = [x for array in states for x in self.to_scalars(array).flat]
        # A final state is the sum of a term that is 0 at every other row.
        is_final = self._make_boundary_flag("is_first_row" if is_reverse else "is_last_row")
        final_states = [
            map_scalars(partial(self._sum_rows_where, is_final), self.to_scalars(x)) for x in states
        ]
        return [*final_states, *(x[None] for x in step_outputs)]

    # The axis of rows. Entry i of an axis that lacks one row belongs to row i.

    def _make_boundary_flag(self, name: str) -> Scalar:
        return self.graph.make_node(name, Dependence.ROWS, is_boolean=True)

    def _sum_rows_where(self, condition: Scalar, term: Scalar) -> Scalar:
        graph = self.graph
        total = graph.make_sum(graph.apply("select", condition, graph.to_number(term), 0))
        return graph.apply("ne", total, 0) if term.is_boolean else total

    def _shift_row(self, operation: str, scalar: Scalar) -> Scalar:
        """Return the value of `scalar` at the "next_row" or at the "previous_row"."""
        if Dependence.ROWS not in scalar.dependence:
            return scalar
        if scalar.dependence == Dependence.ROWS:
            return self.graph.apply(operation, scalar)
        zero = self.graph.make_constant(False if scalar.is_boolean else 0)
        recurrence = self.graph.make_recurrence([zero], is_reverse=operation == "next_row")
        recurrence.updates = [scalar]
        return recurrence.states[0]

    def _apply_along_rows(
        self, equation: JaxprEqn, operands: list[np.ndarray], results: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Complete an equation whose rule gave these `results` for one row."""
        graph, name, params = self.graph, equation.primitive.name, equation.params
        shapes, result_shape = (
            list(map(_get_shape, equation.invars)),
            _get_shape(equation.outvars[0]),
        )
        row_count, row_axis = self._row_counts[0], self.find_row_axis(result_shape)
        lengths = {size for shape in shapes for size in shape if size in self._row_counts}

        if row_axis is None:
            if name not in ("reduce_sum", "dot_general"):
                raise NotFusableError(f"{name} removes the axis of rows")
            is_included = graph.make_constant(True)
            if lengths != {row_count}:
                is_included = graph.apply("not", self._make_boundary_flag("is_last_row"))
            return [map_scalars(partial(self._sum_rows_where, is_included), results[0])]
        if name == "iota" and params["dimension"] == row_axis:
            return [np.full(results[0].shape, graph.make_node("row_index", Dependence.ROWS))]
        if name == "slice":
            if params["start_indices"][row_axis] == 0:
                return results
            return [map_scalars(partial(self._shift_row, "next_row"), results[0])]
        if name == "concatenate" and params["dimension"] == row_axis and len(operands) == 2:
            first, second = operands
            if shapes[0][row_axis] == 1:
                is_first_row = self._make_boundary_flag("is_first_row")
                second = map_scalars(partial(self._shift_row, "previous_row"), second)
                return [map_scalars(partial(graph.apply, "select", is_first_row), first, second)]
            is_last_row = self._make_boundary_flag("is_last_row")
            return [map_scalars(partial(graph.apply, "select", is_last_row), second, first)]

        is_reordered = name == "reshape" and math.prod(result_shape[:row_axis]) != math.prod(
            shapes[0][: self.find_row_axis(shapes[0])]
        )
        keeps_rows = lengths == {result_shape[row_axis]} or name in ("broadcast_in_dim", "iota")
        if is_reordered or not keeps_rows:
            raise NotFusableError(f"{name} rearranges the rows")
        return results
