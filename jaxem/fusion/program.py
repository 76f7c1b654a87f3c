"""A model's function of rows, as one kernel for all the datasets of a `vmap`."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jaxem.core.blocks import pad_rows
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.fusion.graph import NotFusableError, Scalar, collect_scalars, evaluate_scalars
from jaxem.fusion.schedule import Schedule
from jaxem.fusion.tracing import Result, RowFunction, trace_function

#: The name of the `vmap` axis under which the methods of `FusedProgram` must be called.
DATASET_AXIS = "datasets"

MAX_LIVE_SCALARS = 200  # coefficients, sums and states of one thread
MAX_OPERATIONS = 3000  # on one row
_TARGET_LANES = 2**17  # about twice the threads that an H100 runs at once
_MIN_LANE_ROWS = 8
_MAX_LANE_ROWS = 1024  # bounds the rounding error of a lane's running sums


@jax.tree_util.register_static
class FusedProgram:
    """`function` for data whose rows are like `row`. The constructor may raise NotFusableError.

    A sequence has one lane. Independent rows are divided among as many lanes as fill the device.
    """

    def __init__(self, function: RowFunction, model: Model, layout: Layout, row: Data) -> None:
        self.function, self.layout, self._is_sequence = function, layout, model.unit == "sequence"
        self._trace = trace_function(function, model, layout, row)
        totals, row_results = list[Scalar](), list[Scalar]()
        for result in self._trace.results:
            (totals if result.row_axis is None else row_results).extend(result.scalars.flat)
        schedule = self.schedule = Schedule(self._trace.graph, totals, row_results)
        carried_count = max((len(x.states) + len(x.sums) for x in schedule.sweeps), default=0)
        live_count = len(schedule.coefficients) + carried_count
        if not schedule.columns:
            raise NotFusableError("the function reads no rows")
        if live_count > MAX_LIVE_SCALARS or schedule.operation_count > MAX_OPERATIONS:
            raise NotFusableError(
                f"one row takes {schedule.operation_count} operations on {live_count} values"
            )

    def pack_rows(self, data: Data) -> Array:
        """Return the (rows of a lane, columns, lanes) table of all datasets. It is unmapped."""
        from jaxem.fusion.kernel import BLOCK_LANES  # a CPU never imports Pallas

        row_count, dataset_count = len(data.weights), jax.lax.axis_size(DATASET_AXIS)
        chunk_count = self._count_chunks(row_count, dataset_count)
        columns = self._compute_columns(pad_rows(data, chunk_count))
        columns = jax.lax.all_gather(columns, DATASET_AXIS)
        chunks = columns.reshape(dataset_count, len(self.schedule.columns), -1, chunk_count)
        table = chunks.transpose(2, 1, 3, 0).reshape(*chunks.shape[2:0:-1], -1)
        return jnp.pad(table, [(0, 0), (0, 0), (0, -table.shape[2] % BLOCK_LANES)])

    def run(self, model: Model, point: Array, table: Array, row_count: int) -> object:
        """Return the function's result, from the `table` of datasets with `row_count` rows."""
        from jaxem.fusion.kernel import run_kernel

        schedule, dataset_count = self.schedule, jax.lax.axis_size(DATASET_AXIS)
        chunk_count = self._count_chunks(row_count, dataset_count)
        used_lanes = chunk_count * dataset_count
        arrays = jaxpr_as_fun(self._trace.prologue)(*jax.tree.leaves(model), point)
        parameters = [(x, index) for x in arrays for index in np.ndindex(x.shape)]

        def evaluate(scalars: list[Scalar], sums: Mapping[Scalar, Array]) -> list[Array]:
            inputs = dict(sums)
            for scalar in collect_scalars(scalars, sums.__contains__):
                if scalar.operation == "parameter":
                    array, index = parameters[int(scalar.value)]
                    inputs[scalar] = array[index].astype(point.dtype)
            return evaluate_scalars(scalars, inputs, jnp.zeros((), point.dtype))

        zero = self._trace.graph.make_constant(0)
        coefficients = jax.lax.all_gather(
            evaluate([*schedule.coefficients, zero], {}), DATASET_AXIS
        )
        coefficients = jnp.tile(jnp.stack(coefficients), (1, chunk_count))
        coefficients = jnp.pad(coefficients, [(0, 0), (0, table.shape[2] - used_lanes)])

        lane_sums, stores = run_kernel(schedule, coefficients, table)
        totals = lane_sums[:, :used_lanes].reshape(-1, chunk_count, dataset_count).sum(1)
        sums = dict(zip(schedule.sums, _split_by_dataset(totals.T), strict=True))
        stores = _split_by_dataset(jnp.moveaxis(stores[..., :dataset_count], -1, 0))

        def assemble_result(result: Result) -> Array:
            scalars, dtype, row_axis = result
            if row_axis is None:
                values = jnp.array(evaluate(list(scalars.flat), sums), point.dtype)
                return values.reshape(scalars.shape).astype(dtype)
            indices = np.vectorize(schedule.stores.index, [int])(scalars.squeeze(row_axis))
            return jnp.moveaxis(stores[:, indices], 0, row_axis).astype(dtype)

        return jax.tree.unflatten(self._trace.structure, map(assemble_result, self._trace.results))

    def _count_chunks(self, row_count: int, dataset_count: int) -> int:
        """Return the number of lanes for each dataset."""
        if self._is_sequence:
            return 1
        count = min(_TARGET_LANES / dataset_count, row_count / _MIN_LANE_ROWS)
        return 2 ** round(math.log2(max(count, row_count / _MAX_LANE_ROWS, 1)))

    def _compute_columns(self, data: Data) -> Array:
        """Return the (columns, rows) terms that depend on no parameter."""
        dtype, rows = data.weights.dtype, jnp.arange(len(data.weights))
        arrays = [x.reshape(len(rows), math.prod(x.shape[1:])) for x in jax.tree.leaves(data)]
        cells = [x[:, j] for x in arrays for j in range(x.shape[1])]
        flags = {"row_index": rows, "is_first_row": rows == 0, "is_last_row": rows == len(rows) - 1}
        inputs = {
            x: (cells[int(x.value)] if x.operation == "cell" else flags[x.operation]).astype(dtype)
            for x in collect_scalars(self.schedule.columns)
            if x.operation in ("cell", *flags)
        }
        return jnp.stack(
            evaluate_scalars(self.schedule.columns, inputs, jnp.zeros_like(data.weights))
        )


def _split_by_dataset(array: Array) -> Array:
    """Return each dataset's own entry of an unmapped array with a leading axis of datasets."""
    return _select_entry(array, jax.lax.axis_index(DATASET_AXIS))


@jax.custom_batching.custom_vmap
def _select_entry(array: Array, index: Array) -> Array:
    return array[index]


@_select_entry.def_vmap
def _select_all_entries(
    size: int, is_batched: list[bool], array: Array, _: Array
) -> tuple[Array, bool]:
    """The indices are 0, 1, 2, ..., but XLA would still gather them."""
    return array, True
