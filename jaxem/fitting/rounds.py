"""The compiled round: a bounded number of iterations of the loop, for a tile of runs."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxem.core import hooks, loop
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.newton_phase import run_newton_phase
from jaxem.core.params import Layout
from jaxem.core.precision import cast_floats
from jaxem.core.problem import DatasetProblem
from jaxem.core.types import NumpyOrJaxArray
from jaxem.core.units import Units
from jaxem.fusion.problem import FusedProblem
from jaxem.fusion.program import DATASET_AXIS, FusedProgram
from jaxem.inputs.tree_utils import index_tree
from jaxem.runtime.compilation import Kernel
from jaxem.runtime.tiles import vmap_tile

RoundResult = tuple[loop.State, loop.Record | None]


class RoundArguments(NamedTuple):
    """The arguments of a compiled round that are the same for every run."""

    model: Model
    layout: Layout
    settings: loop.Settings
    max_iterations: np.int32


class RoundRequest(NamedTuple):
    """One round for one tile of runs.

    Attributes:
        arguments: what the runs share.
        dtype: the precision of the round.
        history_length: the number of history rows to return, which is 0 for no history.
        positions: (tile size,) the position of each run's dataset in the data source.
        active_count: the number of leading runs that are not padding.
        is_newton: whether the runs are in the Newton phase, and not in the loop of EM steps.
    """

    arguments: RoundArguments
    dtype: type[np.floating]
    history_length: int
    positions: NumpyOrJaxArray
    active_count: int
    is_newton: bool


def run_round(
    arguments: RoundArguments,
    tile: Data,
    units: Units,
    state: loop.State,
    history_length: int,
    is_newton: bool = False,
    axis_name: str | None = None,
) -> RoundResult:
    model, layout, settings, max_iterations = arguments
    run_phase = run_newton_phase if is_newton else loop.run_loop

    def advance_run(data: Data, units: Units, state: loop.State) -> RoundResult:
        problem = DatasetProblem.from_standardized(model, data, units, layout)
        problem = problem.replace(axis_name=axis_name)
        return run_phase(problem, state, settings, max_iterations, history_length)

    copy_count = 1
    if is_newton:  # The directions already share a scan's fixed cost, so sequences run alone.
        copy_count = layout.n_coordinates * (16 if model.unit == "sequence" else 1)
    return vmap_tile(advance_run, model, layout, tile, units, state, copy_count=copy_count)


def pack_tile(
    program: FusedProgram, model: Model, store: Data, positions: Array
) -> tuple[Array, Array]:
    """Return the table of the datasets at `positions`, and their (runs,) term magnitudes."""

    def pack_dataset(data: Data) -> tuple[Array, Array]:
        return program.pack_rows(data), hooks.get_term_magnitude(model, data)

    pack = jax.vmap(pack_dataset, out_axes=(None, 0), axis_name=DATASET_AXIS)
    return pack(index_tree(store, positions))


def run_fused_round(
    arguments: RoundArguments,
    program: FusedProgram,
    table: Array,
    term_magnitudes: Array,
    units: Units,
    state: loop.State,
    row_count: int,
    history_length: int,
) -> RoundResult:
    """Apply `run_round` to the results of `pack_tile`, with one kernel for each E step."""
    model, layout, settings, max_iterations = arguments

    def advance_run(term_magnitude: Array, units: Units, state: loop.State) -> RoundResult:
        problem = FusedProblem(model, layout, units, program, table, row_count, term_magnitude)
        return loop.run_loop(problem, state, settings, max_iterations, history_length)

    return jax.vmap(advance_run, axis_name=DATASET_AXIS)(term_magnitudes, units, state)


round_kernel = Kernel(run_round, "history_length", always_optimize=True)
newton_kernel = Kernel(partial(run_round, is_newton=True), "history_length", has_large_graph=True)
pack_kernel = Kernel(pack_tile)
fused_round_kernel = Kernel(run_fused_round, "row_count", "history_length")
cast_to_float32 = Kernel[Data](partial(cast_floats, dtype=np.float32))
