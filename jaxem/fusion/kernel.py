"""The Pallas kernel of a `Schedule`. Each thread is a lane, which reads its own rows in turn.

The lanes are the last axis of every array, so that a warp reads consecutive addresses.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxem.fusion.graph import Scalar, evaluate_scalars, find_inputs
from jaxem.fusion.schedule import Schedule, Sweep
from jaxem.fusion.special_functions import KERNEL_OPERATIONS

BLOCK_LANES = 128  # the threads of one warpgroup


def run_kernel(schedule: Schedule, coefficients: Array, table: Array) -> tuple[Array, Array]:
    """Return the (sums, lanes) sums and the (rows, stores, lanes) stores.

    Args:
        schedule: what to compute.
        coefficients: (coefficients, lanes), with a multiple of 128 lanes.
        table: (rows, columns, lanes).
    """
    row_count, _, lane_count = table.shape
    # Pallas rejects an empty array.
    store_shape = (row_count, len(schedule.stores)) if schedule.stores else (1, 1)
    outputs = [
        jax.ShapeDtypeStruct((*shape, lane_count), table.dtype)
        for shape in ((max(len(schedule.sums), 1),), store_shape)
    ]
    body = partial(_run_block, schedule)
    sums, stores = launch_blocks(body, outputs, lane_count // BLOCK_LANES)(coefficients, table)
    return sums[: len(schedule.sums)], stores


def launch_blocks(
    body: Callable[..., None], outputs: Sequence[jax.ShapeDtypeStruct], block_count: int
) -> Callable[..., Sequence[Array]]:
    """Return a function that calls `body` for each block, with its index and all the references."""
    from jax.experimental.pallas import mosaic_gpu  # which takes 0.3 s to import

    def fused_e_step(*references: jax.Ref) -> None:
        body(jax.lax.axis_index("block"), *references)

    # Lane semantics need no layout inference, whose time grows faster than the kernel.
    options = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Lane)
    return mosaic_gpu.kernel(
        fused_e_step,
        out_type=outputs,
        grid=(block_count,),
        grid_names=("block",),
        compiler_params=options,
    )


def _run_block(
    schedule: Schedule,
    block_index: Array,
    coefficient_ref: jax.Ref,
    table_ref: jax.Ref,
    sum_ref: jax.Ref,
    store_ref: jax.Ref,
) -> None:
    lanes, last_row = pl.ds(block_index * BLOCK_LANES, BLOCK_LANES), table_ref.shape[0] - 1
    zeros = jnp.zeros(BLOCK_LANES, table_ref.dtype)
    coefficients = {x: coefficient_ref[i, lanes] for i, x in enumerate(schedule.coefficients)}
    sources = {x: (table_ref, i) for i, x in enumerate(schedule.columns)}
    # A loop's carry must have the layout of a loaded array, and not that of a constant.
    loaded_zeros = coefficient_ref[len(coefficients), lanes]

    def evaluate(roots: list[Scalar], inputs: dict[Scalar, Array]) -> list[Array]:
        values = evaluate_scalars(roots, coefficients | inputs, zeros, KERNEL_OPERATIONS)
        return [
            v + loaded_zeros if x.is_constant else v for x, v in zip(roots, values, strict=True)
        ]

    def run_sweep(sweep: Sweep) -> None:
        Carry = tuple[list[Array], list[Array], list[Array]]
        row_inputs = [x for x in find_inputs(sweep.roots, sources | coefficients) if x in sources]

        def get_row(step: Array) -> Array:
            return last_row - step if sweep.is_reverse else step

        def load_row(step: Array) -> list[Array]:
            row = get_row(jnp.minimum(step, last_row))
            return [reference[row, i, lanes] for reference, i in (sources[x] for x in row_inputs)]

        def run_step(step: Array, carry: Carry) -> Carry:
            row_values, states, sums = carry
            next_row_values = load_row(step + 1)  # arrives while this row is computed
            inputs = dict(zip([*row_inputs, *sweep.states], row_values + states, strict=True))
            results = iter(evaluate(sweep.roots, inputs))
            states = [next(results) for _ in states]
            sums = [total + next(results) for total in sums]
            for scalar, value in zip(sweep.stores, results, strict=True):
                store_ref[get_row(step), schedule.stores.index(scalar), lanes] = value
            return next_row_values, states, sums

        start, stop = jnp.int32(0), jnp.int32(last_row + 1)
        states = evaluate([initial for initial, _ in sweep.states.values()], {})
        carry = load_row(start), states, [loaded_zeros] * len(sweep.sums)
        *_, sums = jax.lax.fori_loop(start, stop, run_step, carry)
        for scalar, total in zip(sweep.sums, sums, strict=True):
            sum_ref[schedule.sums.index(scalar), lanes] = total

    for sweep in schedule.sweeps:
        run_sweep(sweep)
        sources |= {x: (store_ref, schedule.stores.index(x)) for x in sweep.stores}
