"""A batch in Dask arrays, which the user's own scheduler fits block by block."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from jaxem.core.data import Data, DataLike, get_arrays
from jaxem.core.model import Model
from jaxem.fitting.driver import fit_datasets
from jaxem.fitting.options import FitOptions
from jaxem.inputs.parameters import infer_layout, parse_fields, stack_fields
from jaxem.inputs.parsing import get_common_length, parse_data
from jaxem.results.fit_result import Fit, concatenate
from jaxem.runtime.compilation import use_float64


def has_dask_arrays(data: DataLike) -> bool:
    return any(hasattr(array, "numblocks") for array in get_arrays(data).values())


@use_float64
def fit_dask_blocks(model: Model, data: DataLike, options: FitOptions) -> Fit:
    """The blocks are those of the first Dask array that has an axis of datasets."""
    import dask  # installed, since it made the arrays

    arrays = get_arrays(data)
    example = {name: np.zeros((1, *np.shape(array)[1:])) for name, array in arrays.items()}
    layout = infer_layout(model, parse_data(model, Data.from_arrays(example), True).make_template())
    fields = parse_fields(model, {} if options.init is None else options.init, "init")
    init = stack_fields(model, fields, layout, True, "init")
    lengths = {name: len(array) for name, array in (arrays | init).items()}
    dataset_count = get_common_length(lengths, "data and init")
    chunked = (x for x in arrays.values() if hasattr(x, "numblocks") and len(x) == dataset_count)
    edges = np.cumsum([0, *next((array.chunks[0] for array in chunked), [dataset_count])])

    def make_delayed_fit(start: int, stop: int) -> object:
        block_options = replace(options, init=_slice_arrays(init, start, stop), progress=False)
        if options.checkpoint is not None:
            directory = Path(options.checkpoint) / f"block-{start}"
            block_options = replace(block_options, checkpoint=directory)
        fit_block = dask.delayed(partial(_fit_block, model, block_options))
        return fit_block(_slice_arrays(arrays, start, stop))

    return concatenate(dask.compute(*(make_delayed_fit(a, b) for a, b in pairwise(edges) if b > a)))


def _slice_arrays(arrays: Mapping[str, np.ndarray], start: int, stop: int) -> dict[str, np.ndarray]:
    return {name: x if len(x) == 1 else x[start:stop] for name, x in arrays.items()}


def _fit_block(model: Model, options: FitOptions, arrays: dict[str, np.ndarray]) -> Fit:
    return fit_datasets(model, Data.from_arrays(arrays), options)
