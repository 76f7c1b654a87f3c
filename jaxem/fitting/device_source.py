"""The datasets of one task on a device with its own memory, where their runs stay too."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np
from jax import Array

from jaxem.core.data import Data
from jaxem.core.loop import State
from jaxem.core.precision import cast_floats
from jaxem.core.units import Units
from jaxem.fitting import rounds
from jaxem.fitting.data_sources import InMemorySource, TileProcessor
from jaxem.fitting.plan import FitPlan, Stage
from jaxem.fitting.rounds import RoundArguments, RoundRequest, RoundResult
from jaxem.fusion.problem import call_e_step, can_fuse_loop
from jaxem.inputs.array_function import take_rows
from jaxem.runtime.compilation import Kernel, use_precision
from jaxem.runtime.executor import Task
from jaxem.runtime.fused_programs import find_program, verify_program
from jaxem.runtime.tiles import round_up_to_power

_DEVICE_CALL_ELEMENTS = 2**24  # of an E step, which take as long as the launches of an iteration


@Kernel
def _narrow_inputs(
    arguments: RoundArguments, units: Units, state: State, positions: Array
) -> tuple[RoundArguments, Units, State, Array]:
    """Return 32-bit inputs. With float64 disabled, JAX narrows only the arrays of NumPy."""
    return *cast_floats((arguments, units, state), np.float32), positions.astype(np.int32)


class DeviceSource(InMemorySource):
    """Tiles of runs advance one at a time, with a fused E step where there is one."""

    def __init__(self, plan: FitPlan, task: Task, initial_iterations: int) -> None:
        super().__init__(plan, task, initial_iterations)
        self._kernel_option, self._bucket = plan.options.kernel, task.bucket

    def advance(self, request: RoundRequest, state: State) -> RoundResult:
        arguments, dtype, history_length, positions, *_ = request
        store, units = self._store.on_device, self.datasets.get_loop_units(positions)
        if request.is_newton:
            tile = take_rows(store, positions)
            return rounds.newton_kernel(arguments, tile, units, state, history_length)
        if dtype == np.float32:
            store = self._float32_store
            arguments, units, state, positions = _narrow_inputs(arguments, units, state, positions)
        with use_precision(dtype):
            model, program = arguments.model, None
            if can_fuse_loop(model, arguments.settings.stop):
                program = find_program(
                    call_e_step, model, arguments.layout, store, self._kernel_option
                )
            if program is None or not verify_program(program, model, store, positions, state.point):
                tile = take_rows(store, positions)
                return rounds.round_kernel(arguments, tile, units, state, history_length)
            packed = rounds.pack_kernel(program, model, store, positions)
            return rounds.fused_round_kernel(
                arguments, program, *packed, units, state, self._bucket.row_count, history_length
            )

    def precompile(
        self, process_tile: TileProcessor, run_indices: np.ndarray, stage: Stage
    ) -> AbstractContextManager[None]:
        return nullcontext()  # a fused kernel is verified at the starts, so it must wait for them

    @cached_property
    def _float32_store(self) -> Data:
        return rounds.cast_to_float32(self._store.on_device)

    def _choose_tile_size(self, run_count: int) -> int:
        """Padding costs as much as a run, but each further size costs a compilation."""
        run_elements, sizes = self._bucket.dataset_elements, [self._max_tile_size]
        while sizes[-1] >= 16 and sizes[-1] * run_elements > _DEVICE_CALL_ELEMENTS // 2:
            sizes.append(round_up_to_power(sizes[-1] // 16, 2))

        def estimate_cost(size: int) -> int:
            return math.ceil(run_count / size) * (size * run_elements + _DEVICE_CALL_ELEMENTS)

        return min(sizes, key=estimate_cost)
