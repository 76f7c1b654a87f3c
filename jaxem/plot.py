"""Plots of fits. Each function draws on the matplotlib axes `ax`, or new ones, and returns them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypedDict

import jax
import numpy as np

import jaxem
from jaxem.analysis.convergence import convergence
from jaxem.analysis.fitted_batch import FittedBatch
from jaxem.analysis.history import require_history
from jaxem.analysis.report import Report
from jaxem.analysis.selection import Selection
from jaxem.core.data import Data, DataLike
from jaxem.core.status import Status
from jaxem.extras import require_extra
from jaxem.inputs.parameters import flatten_fields
from jaxem.inputs.transfers import download
from jaxem.inputs.tree_utils import index_tree
from jaxem.models.mixture import Mixture
from jaxem.models.state_space import LinearGaussianSSM
from jaxem.results.batchable import BatchableResult
from jaxem.results.fit_result import Fit
from jaxem.runtime.compilation import use_float64
from jaxem.runtime.device_profile import get_kernel_config

with require_extra("plot"):
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator

__all__ = ["batch", "bound", "gap", "mixture", "scores", "spectrum", "states"]


class _TextOptions(TypedDict):
    parse_math: bool
    usetex: bool


_PLAIN_TEXT = _TextOptions(parse_math=False, usetex=False)  # a name can contain dollar signs
_GRAY = "0.65"


def _prepare_axes(ax: Axes | None, x_label: str, y_label: str, integer_ticks: bool = False) -> Axes:
    ax = ax or pyplot.subplots(layout="constrained")[1]
    ax.set_xlabel(x_label, **_PLAIN_TEXT)
    ax.set_ylabel(y_label, **_PLAIN_TEXT)
    if integer_ticks:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def _require_single_dataset(result: BatchableResult) -> None:
    if result.batched:
        raise ValueError("This plot shows one dataset, not a batch. Select one, as in fits[0].")


def _read_rows(fit: Fit, data: DataLike) -> Data:
    """Return the rows of positive weight, as NumPy arrays."""
    _require_single_dataset(fit)
    datasets = use_float64(FittedBatch.from_fit)(fit, data).batch
    rows = index_tree(
        datasets.map_arrays(download).read_tile(np.zeros(1, int), datasets.lengths[0]), 0
    )
    return index_tree(rows, rows.weights > 0)


def _resolve_column(fit: Fit, column: int | str, array_name: str = "values") -> tuple[int, str]:
    """Return the index and the label of a column of the array `array_name`."""
    names = fit.naming.columns.get(array_name, [])
    if isinstance(column, str) and column not in names:
        raise ValueError(f"The fit has no column {column!r}. It has {names or 'only indices'}.")
    index = names.index(column) if isinstance(column, str) else column
    default_label = f"{'column' if array_name == 'values' else 'covariate'} {index}"
    return index, names[index] if names else default_label


def _make_grid(x: np.ndarray, point_count: int) -> np.ndarray:
    low, high = np.nanmin(x), np.nanmax(x)
    return np.linspace(low - (high - low) / 12, high + (high - low) / 12, point_count)


def _make_median_rows(rows: Data, row_count: int) -> Data:
    """Return rows with missing values, and the median exposure, trials and covariates of `rows`."""
    arrays = {
        name: np.nanquantile(array, [0.5] * row_count, 0, method="lower")
        for name, array in rows.arrays().items()
        if name in ("covariates", "exposure", "trials")
    }
    return Data.from_arrays(arrays | {"values": np.full((row_count, rows.values.shape[1]), np.nan)})


def _require_mixture(fit: Fit) -> Mixture:
    if not isinstance(fit.model, Mixture):
        raise TypeError(f"{fit.model!r} is not a mixture. For a sequence, use plot.states.")
    return fit.model


def _is_discrete(fit: Fit) -> bool:
    families = _require_mixture(fit).components.families
    return all(family.measure != "continuous" for family in families)


def _compute_marginal_densities(fit: Fit, rows: Data, grid: dict[int, np.ndarray]) -> np.ndarray:
    """Return the (k, points) densities of the components, each multiplied by its weight.

    `grid` holds (points,) values by column index. The other columns are marginalized out.
    """
    model, point_count = _require_mixture(fit), len(next(iter(grid.values())))
    points = _make_median_rows(rows, point_count)
    points = replace(points, weights=np.ones(point_count), kernel_config=get_kernel_config())
    for index, values in grid.items():
        points.values[:, index] = values
    evaluate = jax.jit(lambda params, data: model.compute_component_densities(params, data)[0])
    log_densities = use_float64(evaluate)(fit.params, points)
    return np.exp(np.asarray(log_densities)) * fit.params.weights[:, None]


def mixture(
    fit: Fit,
    data: DataLike,
    columns: int | str | Iterable[int | str] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot the components of a mixture over its data.

    One column gives a histogram. Two give a scatter plot, with contours that contain 39% and 86%
    of a Gaussian's mass. A mixture of regressions gives its lines along one covariate.

    Args:
        fit: one fit of a `Mixture`.
        data: one dataset: (rows, columns), (rows,), a data frame or a `Data`.
        columns: the indices or names of one or two columns; by default the first two. For a
            mixture of regressions, it selects the covariate.
        ax: the axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    rows = _read_rows(fit, data)
    _require_mixture(fit)
    columns = range(min(rows.values.shape[1], 2)) if columns is None else columns
    selected = [columns] if isinstance(columns, str | int) else list(columns)
    colors = [f"C{label}" if label >= 0 else _GRAY for label in jaxem.predict(fit, rows)]
    if rows.covariates is not None:
        return _plot_regression_lines(fit, rows, selected[0], colors, ax)
    if len(selected) == 1:
        return _plot_histogram(fit, rows, selected[0], ax)
    return _plot_contours(fit, rows, selected, colors, ax)


def _plot_contours(
    fit: Fit, rows: Data, columns: list[int | str], colors: list[str], ax: Axes | None
) -> Axes:
    (i, x_label), (j, y_label) = (_resolve_column(fit, column) for column in columns)
    ax, (x, y) = _prepare_axes(ax, x_label, y_label), rows.values[:, [i, j]].T
    ax.scatter(x, y, 10, colors, alpha=0.6, linewidths=0)
    if _is_discrete(fit):
        return ax
    x, y = np.meshgrid(_make_grid(x, 128), _make_grid(y, 128))
    densities = _compute_marginal_densities(fit, rows, {i: x.ravel(), j: y.ravel()})
    for k, density in enumerate(densities):
        if density.max() > 0:
            levels = density.max() * np.exp([-2, -0.5])
            ax.contour(x, y, density.reshape(x.shape), levels, colors=f"C{k}")
    return ax


def _plot_histogram(fit: Fit, rows: Data, column: int | str, ax: Axes | None) -> Axes:
    index, label = _resolve_column(fit, column)
    is_observed = ~np.isnan(rows.values[:, index])
    ax, x = _prepare_axes(ax, label, "density"), rows.values[is_observed, index]
    if _is_discrete(fit):
        bin_width = np.ceil((np.ptp(x) + 1) / 60)
        edges = np.arange(x.min(), x.max() + bin_width + 1, bin_width) - 0.5
        grid = np.unique(np.linspace(x.min(), x.max(), 512).round())
    else:
        bin_count = min(int(2 * len(x) ** (1 / 3)) + 5, 80)
        edges, grid = np.linspace(x.min(), x.max(), bin_count + 1), _make_grid(x, 512)
    ax.hist(x, edges.tolist(), weights=rows.weights[is_observed], density=True, color="0.85")
    densities = _compute_marginal_densities(fit, rows, {index: grid})
    marker = "." if len(grid) < 60 else ""
    for k, density in enumerate(densities):
        ax.plot(grid, density, marker=marker, color=f"C{k}", label=f"component {k}")
    ax.plot(grid, densities.sum(0), "k--", linewidth=1, label="mixture")
    ax.legend()
    return ax


def _plot_regression_lines(
    fit: Fit, rows: Data, column: int | str, colors: list[str], ax: Axes | None
) -> Axes:
    index, label = _resolve_column(fit, column, "covariates")
    ax, x = _prepare_axes(ax, label, _resolve_column(fit, 0)[1]), rows.covariates[:, index]
    ax.scatter(x, rows.values[:, 0], 10, colors, alpha=0.6, linewidths=0)
    endpoints = _make_median_rows(rows, 2)
    endpoints.covariates[:, index] = x.min(), x.max()
    for k in range(len(fit.params.weights)):
        y = jaxem.posterior(fit, replace(endpoints, labels=np.full(2, k))).values
        ax.plot(endpoints.covariates[:, index], y, color=f"C{k}")
    return ax


def states(fit: Fit, data: DataLike, column: int | str = 0, *, ax: Axes | None = None) -> Axes:
    """Plot one column of a sequence with its latent states.

    A hidden Markov model gives its Viterbi path as shading. A state-space model gives the smoothed
    signal, with a band of two standard deviations.

    Args:
        fit: one fit of a model of sequences.
        data: one dataset: (steps, columns), (steps,), a data frame or a `Data`. Several sequences
            are drawn end to end.
        column: the index or name of the column.
        ax: the axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    rows, (index, label) = _read_rows(fit, data), _resolve_column(fit, column)
    if fit.model.unit != "sequence":
        raise TypeError(f"{fit.model!r} has no sequences. For a mixture, use plot.mixture.")
    if rows.groups is not None:
        rows = index_tree(rows, np.argsort(rows.groups, kind="stable"))
    ax, steps = _prepare_axes(ax, "step", label, integer_ticks=True), np.arange(len(rows.values))
    if isinstance(fit.model, LinearGaussianSSM):
        smoothed, loadings = jaxem.posterior(fit, rows), fit.params.observation_matrix[index]
        signal = smoothed.means @ loadings
        half_width = 2 * np.sqrt(smoothed.covariances @ loadings @ loadings)
        ax.plot(steps, rows.values[:, index], ".", color=_GRAY, label="observed")
        ax.plot(steps, signal, label="smoothed")
        ax.fill_between(steps, signal - half_width, signal + half_width, alpha=0.25, linewidth=0)
    else:
        _shade_states(ax, np.asarray(jaxem.predict(fit, rows)))
        ax.plot(steps, rows.values[:, index], color="0.15", linewidth=0.6)
    for last_step in () if rows.groups is None else np.flatnonzero(np.diff(rows.groups)):
        ax.axvline(float(last_step) + 0.5, color="k", linewidth=0.5, linestyle=":")
    ax.margins(x=0)
    ax.legend(loc="upper right")
    return ax


def _shade_states(ax: Axes, path: np.ndarray) -> None:
    """Shade each run of equal states in the (steps,) `path`."""
    edges = np.flatnonzero(np.diff(path, prepend=-2, append=-2))
    spans = np.column_stack([edges[:-1] - 0.5, np.diff(edges)])
    for k in np.unique(path[path >= 0]):
        ax.broken_barh(
            spans[path[edges[:-1]] == k].tolist(),
            (0, 1),
            color=f"C{k}",
            label=f"state {k}",
            alpha=0.3,
            linewidth=0,
            transform=ax.get_xaxis_transform(),
        )


def gap(fit: Fit, data: DataLike, *, ax: Axes | None = None) -> Axes:
    """Plot the objective's gap to its maximum at each step, and the slope that (3.24) predicts.

    Args:
        fit: one fit, fitted with ``history=True``.
        data: the dataset that was fitted: (rows, columns), (rows,), a data frame or a `Data`.
        ax: the axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    _require_single_dataset(fit)
    objective, report = np.asarray(require_history(fit).objective), convergence(fit, data)
    maximum = jaxem.evaluate(fit.model, report.params, _read_rows(fit, data)).objective
    gaps = np.where(maximum > objective, maximum - objective, np.nan)
    ax = _prepare_axes(ax, "step", "gap to the maximum (nats)", integer_ticks=True)
    label = "accelerated" if fit.accelerator else "plain EM"
    (line,) = ax.semilogy(gaps, label=label, linewidth=2.5, alpha=0.7)
    if 0 < report.rate < 1 and np.isfinite(gaps).any():
        # The gap is a squared distance, so it decreases at the square of the rate.
        if fit.accelerator:
            steps = np.arange(len(gaps) // 3, len(gaps))
            predicted = gaps[steps[0]] * report.rate ** (2 * (steps - steps[0]))
            ax.semilogy(steps, predicted, ":", color=line.get_color(), label="slope of plain EM")
        else:
            steps, last = np.arange(len(gaps)), np.flatnonzero(np.isfinite(gaps))[-1]
            predicted = np.exp(np.log(gaps[last]) + 2 * (steps - last) * np.log(report.rate))
            ax.semilogy(predicted, "k--", linewidth=1, label=f"(3.24): rate {report.rate:.4f}")
    ax.legend()
    return ax


def spectrum(report: Report, *, ax: Axes | None = None) -> Axes:
    """Plot the eigenvalues of both sides of (3.24), starting with the slowest direction.

    Args:
        report: the result of `convergence` for one fit.
        ax: the axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    _require_single_dataset(report)
    ax = _prepare_axes(ax, "direction", "fraction of missing information", integer_ticks=True)
    ax.plot(report.eigenvalues, "o", markersize=9, fillstyle="none", label="$I_c^{-1} I_m$")
    ax.plot(report.jacobian_eigenvalues, "+", markersize=7, label="Jacobian of the EM map")
    ax.axhline(1, color=_GRAY, linewidth=1)
    ax.set_title(f"slowest: {report.names[np.argmax(report.slowest_direction)]}", **_PLAIN_TEXT)
    ax.legend()
    return ax


def bound(fit: Fit, data: DataLike, step: int = 0, *, ax: Axes | None = None) -> Axes:
    """Plot the objective along one step of a fit, with the lower bound that the M step maximizes.

    The bound is Q(θ | θt) - H(θt | θt), which is tangent to the objective at θt.

    Args:
        fit: one fit, fitted with ``history=True``.
        data: the dataset that was fitted: (rows, columns), (rows,), a data frame or a `Data`.
        step: the index t of the step, from 0 to ``fit.n_steps - 1``.
        ax: the axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    _require_single_dataset(fit)
    points = flatten_fields(fit.layout, require_history(fit).params.as_dict())
    if not 0 <= step < fit.n_steps:
        raise ValueError(f"step must be from 0 to {fit.n_steps - 1}, not {step!r}.")
    start, positions = points[step], np.arange(-20, 61) / 20
    params = fit.layout.unflatten(start + positions[:, None] * (points[step + 1] - start))
    masks = [params.domains[name].is_valid(value) for name, value in params.as_dict().items()]
    is_valid = np.all([mask.reshape(len(positions), -1).all(1) for mask in masks], axis=0)
    positions, params = positions[is_valid], index_tree(params, is_valid)

    rows = index_tree(_read_rows(fit, data), None)
    objective = jaxem.evaluate(fit.model, params, rows).objective
    q = np.asarray(jaxem.Q(fit.model, params, fit.layout.unflatten(start), rows))
    (origin,) = np.flatnonzero(positions == 0)
    lower_bound = q - q[origin] + objective[origin]

    ax = _prepare_axes(ax, f"from step {step} (0) to step {step + 1} (1)", "nats")
    label = "log-likelihood" if fit.model.prior is None else "objective"
    ax.plot(positions, objective, label=label)
    label = r"$Q(\theta \mid \theta_t) - H(\theta_t \mid \theta_t)$"
    ax.plot(positions, lower_bound, label=label)
    ax.plot([0, 1], lower_bound[np.isin(positions, [0, 1])], "ko", markersize=4)
    gain = np.nanmax(objective) - objective[origin]
    if gain > 0:
        ax.set_ylim(objective[origin] - gain, objective[origin] + 1.2 * gain)
    ax.legend()
    return ax


def scores(selection: Selection, *, ax: Axes | None = None) -> Axes:
    """Plot each model's score, or for a batch the number of datasets that selected it.

    Args:
        selection: the result of `select` or `select_batch`.
        ax: the axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    indices = np.arange(len(selection.fits))
    if selection.batched:
        label = f"datasets for which {selection.criterion} selects the model"
        ax = _prepare_axes(ax, label, "", integer_ticks=True)
        ax.barh(indices, (selection.index[:, None] == indices).sum(0))
    else:
        ax = _prepare_axes(ax, f"{selection.criterion}, lower is better", "")
        ax.scatter(selection.scores, indices, c=np.where(indices == selection.index, "C1", "C0"))
        ax.grid(axis="y", color="0.9")
        ax.set_axisbelow(True)
    ax.set_yticks(indices, [repr(fit.model) for fit in selection.fits], **_PLAIN_TEXT)
    ax.set_ylim(len(indices) - 0.5, -0.5)
    return ax


def batch(fits: Fit, *, ax: Axes | None = None) -> Axes:
    """Plot each fit's log-likelihood per observation against its steps, colored by its status.

    Args:
        fits: a batch of fits.
        ax: the axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    ax = _prepare_axes(ax, "steps", "log-likelihood per observation")
    with np.errstate(divide="ignore", invalid="ignore"):
        mean_log_likelihood = fits.log_likelihood / fits.n_observations
    for status in Status:
        if (mask := fits.status == status).any():
            x, y = np.maximum(fits.n_steps[mask], 1), mean_log_likelihood[mask]
            label = f"{mask.sum():,} {status}"
            ax.scatter(x, y, 12, f"C{status.value}", alpha=0.6, linewidths=0, label=label)
    ax.set_xscale("log")
    ax.legend(title=f"{len(fits):,} fits")
    return ax
