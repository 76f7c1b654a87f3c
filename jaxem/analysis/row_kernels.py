"""Applying a function of rows to a tile of datasets."""

from functools import partial

import jax
import numpy as np
from jax import Array

from jaxem.core.blocks import map_rows
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.params import Layout, Params
from jaxem.fusion.program import DATASET_AXIS, FusedProgram
from jaxem.fusion.tracing import RowFunction
from jaxem.runtime.compilation import Kernel
from jaxem.runtime.fused_programs import (
    KernelOption,
    find_program,
    verify_program,
)
from jaxem.runtime.tiles import vmap_tile


def apply_to_rows(
    function: RowFunction,
    model: Model,
    layout: Layout,
    points: np.ndarray,
    tile: Data,
    kernel: KernelOption,
) -> object:
    """Return the (datasets, rows, ...) results of `function` at the (datasets, size) `points`."""
    if model.unit == "sequence":  # XLA itself fuses a function of independent rows
        program = find_program(function, model, layout, tile, kernel)
        if program and verify_program(program, model, tile, np.arange(len(points)), points):
            return fused_kernel(program, model, points, tile)
    return _plain_kernel(model, layout, points, tile, function)


def _apply_to_tile(
    model: Model, layout: Layout, points: Array, tile: Data, function: RowFunction
) -> object:
    def apply_to_dataset(data: Data, point: Array) -> object:
        return map_rows(model, layout.unflatten(point), data, partial(function, model))

    return vmap_tile(apply_to_dataset, model, layout, tile, points)


def _apply_fused(program: FusedProgram, model: Model, points: Array, tile: Data) -> object:
    def apply_to_dataset(data: Data, point: Array) -> object:
        def run_program(_: Params, rows: Data) -> object:
            return program.run(model, point, program.pack_rows(rows), len(rows.weights))

        return map_rows(model, program.layout.unflatten(point), data, run_program)

    return jax.vmap(apply_to_dataset, axis_name=DATASET_AXIS)(tile, points)


_plain_kernel = Kernel(_apply_to_tile, "function")
fused_kernel = Kernel(_apply_fused)
