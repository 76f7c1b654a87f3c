"""The public functions that fit models."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from os import PathLike

from numpy.typing import DTypeLike

from jaxem.core.accelerators import Accelerator
from jaxem.core.array_specs import ARRAY_SPECS
from jaxem.core.data import ChunkSource, DataLike, FrameLike
from jaxem.core.fixed import FixedOption
from jaxem.core.frames import to_frame
from jaxem.core.loop import DEFAULT_MAX_STEPS, DEFAULT_TOL
from jaxem.core.model import Model, Prior
from jaxem.core.params import ParamsLike
from jaxem.core.stopping import StoppingRule
from jaxem.fitting.dask_backend import fit_dask_blocks, has_dask_arrays
from jaxem.fitting.driver import fit_datasets, fit_source, warn_if_not_converged
from jaxem.fitting.online import fit_online
from jaxem.fitting.options import FitOptions, validate_keywords
from jaxem.fitting.sharded_source import fit_sharded
from jaxem.fitting.summing_sources import StreamSource
from jaxem.inputs.chunks import ChunkSurvey, iterate_chunks
from jaxem.inputs.grouped_frame import ColumnSelection, GroupedFrame, assign_columns
from jaxem.inputs.parsing import require_model
from jaxem.results.fit_result import Fit
from jaxem.runtime.compilation import use_float64
from jaxem.runtime.device_profile import DevicesOption, resolve_devices
from jaxem.runtime.fused_programs import KernelOption


@validate_keywords()
def fit(
    model: Model,
    data: DataLike,
    *,
    init: ParamsLike | None = None,
    restarts: int | None = None,
    seed: int = 0,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    accelerator: Accelerator | str | None = "auto",
    stop: StoppingRule | str = "gap",
    fixed: FixedOption = None,
    prior: Prior = None,
    history: bool = False,
    dtype: DTypeLike = "float64",
    devices: DevicesOption = None,
    kernel: KernelOption = "auto",
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit `model` to one dataset by the EM algorithm (Dempster, Laird and Rubin, 1977).

    Args:
        model: such as ``GaussianMixture(3)``.
        data: a (rows, columns) or (rows,) array, a data frame, or a `Data`. NaN is a missing value.
        init: a ``model.Params``, or a dict of its fields. Omitted fields start automatically.
        restarts: the number of automatic starts. By default a mixture or a hidden Markov model
            searches until its starts agree, or stop finding better maxima.
        seed: the seed of the automatic starts.
        tol: the log-likelihood still to be gained, in nats, at which to stop. With 0 the fit takes
            exactly `max_steps` steps.
        max_steps: the maximum number of evaluations of the EM map, and of Newton steps.
        accelerator: "squarem", "anderson", "quasi-newton", an `Accelerator`, or None for plain
            EM. "auto" is SQUAREM or the model's own method, and then Newton steps if that is slow.
        stop: the quantity that `tol` bounds. It is "gap"; "residual", the length of M(θ) - θ;
            "change", the largest change of a parameter; or a `StoppingRule`.
        fixed: field names, or a dict from field names to masks that are true where an entry is
            fixed. The values come from `init`.
        prior: "weak", which is scaled to each dataset, or a dict from field names to
            `jaxem.priors`. The fit is then the mode of the posterior.
        history: whether to record the parameters, the log-likelihood and Q at every step.
        dtype: the precision of the steps, float64 or float32. The last steps are always in float64.
        devices: "all", or some of ``jax.devices()``. One dataset is split over them by rows, and a
            batch by datasets. If they span processes, each process passes its own part.
        kernel: "auto" runs each E step as one fused kernel where the GPU and the model allow it,
            and "xla" never does. The results are the same to rounding.
        checkpoint: a directory in which finished datasets are stored, so that the same call can
            resume.
        progress: whether to show a progress bar. By default one appears after a second, at a
            terminal or in a notebook.

    Returns:
        A `Fit`, whose `params` are float64 NumPy arrays.

    Raises:
        ValueError: if the data are invalid. A fit that does not converge emits a
            `ConvergenceWarning` instead.
    """
    require_model(model)
    options = FitOptions.from_arguments(locals())
    if len(resolve_devices(devices)) == 1 or model.unit == "dataset":
        result = fit_datasets(model, data, options, batched=False)[0]
    else:
        result = fit_sharded(model, data, options)
    warn_if_not_converged(result, options)
    return result


@validate_keywords()
def fit_batch(
    model: Model,
    data: DataLike,
    *,
    init: ParamsLike | None = None,
    restarts: int | None = None,
    seed: int = 0,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    accelerator: Accelerator | str | None = "auto",
    stop: StoppingRule | str = "gap",
    fixed: FixedOption = None,
    prior: Prior = None,
    history: bool = False,
    dtype: DTypeLike = "float64",
    devices: DevicesOption = None,
    kernel: KernelOption = "auto",
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit `model` to each of many datasets. The keyword arguments are those of `fit`.

    Args:
        model: such as ``GaussianMixture(3)``.
        data: a (datasets, rows, columns) array, a `Data` of such arrays, or a list of datasets of
            any lengths. A leading axis of length 1 is shared. Memory maps, Dask arrays and SciPy's
            sparse matrices are read in parts. Each row of a sparse matrix is a dataset of one
            column.
        init: one set of parameters, or fields with a leading axis of datasets.

    Returns:
        A `Fit` whose arrays have a leading axis of datasets. A dataset with invalid values gets the
        status INVALID_DATA, and does not affect the others.
    """
    options = FitOptions.from_arguments(locals())
    fits = (fit_dask_blocks if has_dask_arrays(data) else fit_datasets)(model, data, options)
    warn_if_not_converged(fits, options)
    return fits


@validate_keywords()
def fit_groups(
    model: Model,
    frame: FrameLike,
    by: ColumnSelection,
    columns: ColumnSelection | None = None,
    *,
    weights: ColumnSelection | None = None,
    covariates: ColumnSelection | None = None,
    censored: ColumnSelection | None = None,
    exposure: ColumnSelection | None = None,
    trials: ColumnSelection | None = None,
    noise: ColumnSelection | None = None,
    labels: ColumnSelection | None = None,
    groups: ColumnSelection | None = None,
    random: ColumnSelection | None = None,
    init: ParamsLike | None = None,
    restarts: int | None = None,
    seed: int = 0,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    accelerator: Accelerator | str | None = "auto",
    stop: StoppingRule | str = "gap",
    fixed: FixedOption = None,
    prior: Prior = None,
    history: bool = False,
    dtype: DTypeLike = "float64",
    devices: DevicesOption = None,
    kernel: KernelOption = "auto",
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit `model` to each group of rows of a data frame, in one batch.

    The keyword arguments from `weights` to `random` name the columns that hold those arrays of
    `Data`, as in ``weights="n"`` or ``covariates=["age", "dose"]``. The others are those of `fit`.

    Args:
        model: such as ``GaussianMixture(3)``.
        frame: a pandas, Polars or Arrow data frame.
        by: the name of the key column, or a list of names.
        columns: the columns to model. By default, all that no other argument names.

    Returns:
        A batch with one fit for each key, in the order in which the keys first appear. Every
        function of (fit, data) then accepts a frame, and finds each fit's rows by its key.
    """
    arguments = dict(locals())
    options = FitOptions.from_arguments(arguments)
    if (table := to_frame(frame)) is None:
        raise TypeError(f"frame must be a data frame, not a {type(frame).__name__}. Use fit_batch.")
    array_columns = {name: x for name in ARRAY_SPECS if (x := arguments.get(name)) is not None}
    metadata = assign_columns(table, by, columns, array_columns)
    grouped = GroupedFrame.from_frame(model, table, metadata)
    fits = replace(fit_datasets(model, grouped.batch, options), keys=grouped.batch.keys)
    warn_if_not_converged(fits, options)
    return fits


@validate_keywords(
    devices="a stream is fitted on the current device",
    kernel="a stream's speed is that of its uploads, so it uses no fused kernel",
    checkpoint="a checkpoint stores the finished datasets of a batch",
)
@use_float64
def fit_stream(
    model: Model,
    source: ChunkSource,
    *,
    online: bool = False,
    init: ParamsLike | None = None,
    restarts: int | None = None,
    seed: int = 0,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    accelerator: Accelerator | str | None = "auto",
    stop: StoppingRule | str = "gap",
    fixed: FixedOption = None,
    prior: Prior = None,
    history: bool = False,
    dtype: DTypeLike = "float64",
    progress: bool | None = None,
) -> Fit:
    """Fit `model` to one dataset that need not fit in memory.

    The keyword arguments other than `online` are those of `fit`.

    Args:
        model: such as ``GaussianMixture(3)``.
        source: a memory map or a `Data` of them, a list of chunks, or a function that returns an
            iterator of chunks. A chunk is like the `data` of `fit`, and holds whole groups or
            sequences.
        online: whether to read the source only once, by online EM (Cappé and Moulines, 2009). The
            source may then be an iterator, and its rows should be in random order.

    Returns:
        The `Fit` that `fit` would return, computed with one pass over `source` for each step. An
        online fit is approximate, and has the status MAX_STEPS and no log-likelihood.
    """
    require_model(model)
    options = FitOptions.from_arguments(locals())
    if online and history:
        raise TypeError("fit_stream takes no history when online=True. Pass history=False.")
    if model.unit == "dataset":
        raise TypeError(f"The statistics of {model!r} are not sums over chunks. Use fit.")
    if online:
        return fit_online(model, iterate_chunks(model, source), options)
    if isinstance(source, Iterator):
        raise TypeError(
            "source can be read only once, but each step needs a pass. Pass a function that "
            "returns a new iterator, or use online=True."
        )
    survey = ChunkSurvey.from_chunks(model, iterate_chunks(model, source))
    make_source = partial(StreamSource, survey=survey, source=source)
    result = fit_source(model, survey.make_sample_batch(model), options, make_source)
    warn_if_not_converged(result, options)
    return result
