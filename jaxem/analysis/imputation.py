"""Multiple imputation."""

from dataclasses import replace
from os import PathLike

import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from jaxem.analysis.bootstrap import fit_replicates
from jaxem.analysis.fitted_batch import FittedBatch, require_fit
from jaxem.analysis.prediction import collect_rows
from jaxem.analysis.refit import INHERITED_OPTION_REASONS
from jaxem.analysis.resampling import draw_tile
from jaxem.core.accelerators import Accelerator
from jaxem.core.capabilities import SupportsImputation, require_capability, supports
from jaxem.core.data import Data, DataLike
from jaxem.core.loop import DEFAULT_MAX_STEPS, DEFAULT_TOL
from jaxem.core.model import Model
from jaxem.core.params import Params, ParamsLike
from jaxem.core.stopping import StoppingRule
from jaxem.fitting.options import FitOptions, require_integer, validate_keywords
from jaxem.inputs.batch_view import BatchView
from jaxem.inputs.memory import require_memory
from jaxem.inputs.transfers import download
from jaxem.results.convergence_warning import emit_warning
from jaxem.results.fit_result import Fit
from jaxem.runtime.compilation import use_float64
from jaxem.runtime.device_profile import DevicesOption
from jaxem.runtime.fused_programs import KernelOption

_MIN_RESAMPLED_SEQUENCES = 10  # with fewer, the bootstrap is parametric
_MAX_KEY_INDEX = 2**32 - 1


@validate_keywords(**INHERITED_OPTION_REASONS)
@use_float64
def impute(
    fit: Fit,
    data: DataLike,
    m: int = 20,
    *,
    init: ParamsLike | None = None,
    restarts: int | None = None,
    seed: int = 0,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    accelerator: Accelerator | str | None = "auto",
    stop: StoppingRule | str = "gap",
    history: bool = False,
    dtype: DTypeLike = "float64",
    devices: DevicesOption = None,
    kernel: KernelOption = "auto",
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | None = None,
) -> np.ndarray | list[np.ndarray]:
    """Return `m` copies of the values, each with new draws of the missing cells (Rubin, 1987).

    Each copy is drawn under the fit of its own bootstrap replicate, as in Honaker and King (2010),
    so the copies also reflect the uncertainty of the parameters. The keyword arguments are those of
    `bootstrap`.

    Args:
        fit: one fit or a batch, of a model that defines `draw_missing`.
        data: the data to complete. The replicates resample them, and start at `fit`.
        m: the number of copies.
        seed: the seed of the replicates and of the draws.

    Returns:
        An (m, rows, columns) array. For a batch it has a leading axis of datasets, or is a list if
        `data` is a list.
    """
    options = FitOptions.from_arguments(locals())
    require_fit(fit)
    require_integer("m", m, 1)
    if not supports(fit.model, SupportsImputation):
        raise TypeError(f"{fit.model!r} cannot draw missing cells. Define draw_missing.")
    fitted = FittedBatch.from_fit(fit, data)
    model, batch = fitted.model, fitted.batch
    cell_count = int(batch.lengths.sum()) * batch.column_count
    require_memory(2 * int(m) * cell_count, f"{m:,} copies of data", "Lower m, or pass fewer fits.")
    replicate_count = m + max(m // 2, 5)  # the surplus replaces replicates that fail
    parametric = model.unit == "sequence" and batch.count_groups().min() < _MIN_RESAMPLED_SEQUENCES
    fits = fit_replicates(fit, fitted, replicate_count, parametric, options)
    converged_first = np.argsort(~fits.converged.reshape(-1, replicate_count), 1, kind="stable")
    offsets = replicate_count * np.arange(len(converged_first))
    fits = fits[(converged_first[:, :m] + offsets[:, None]).ravel()]
    copies = FittedBatch.from_fit(fits, BatchView.repeat(batch, m))
    points = np.where(fits.converged[:, None], copies.points, np.nan)
    if not fits.converged.all():
        emit_warning(
            f"{(~fits.converged).sum():,} copies keep their missing cells, because too many "
            f"bootstrap replicates failed. {fits.message[fits.converged.argmin()]}"
        )

    def impute_tile(indices: np.ndarray, tile: Data) -> np.ndarray:
        draws = draw_tile(
            model,
            fitted.layout,
            points[indices],
            replace(tile, complete=False),
            np.int64(seed),
            _MAX_KEY_INDEX - indices,  # parametric replicates use the keys from index 0 upward
            _draw_missing_cells,
        )
        values, draws = download((tile.values, draws))
        return np.where(np.isnan(values), draws, values)

    values = collect_rows(copies, impute_tile)
    values = values.reshape(-1, m, *values.shape[1:])
    if batch.offsets is not None:
        return [np.stack(dataset_copies) for dataset_copies in values]
    return values if fit.batched else values[0]


def _draw_missing_cells(model: Model, key: Array, params: Params, data: Data) -> Array:
    return require_capability(model, SupportsImputation).draw_missing(key, params, data)
