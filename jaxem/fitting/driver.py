"""The path from a model and its data to a `Fit`. The public functions and analyses share it."""

from collections.abc import Callable

import numpy as np

from jaxem.core.data import DataLike
from jaxem.core.history import History, build_history
from jaxem.core.model import Model
from jaxem.core.params import Params
from jaxem.core.status import DIVERGED, DIVERGENCE_ADVICE, Status
from jaxem.fitting.data_sources import DataSource
from jaxem.fitting.multistart import MultistartOptimizer
from jaxem.fitting.options import FitOptions
from jaxem.fitting.outcome import Outcome, pad_history_tables
from jaxem.fitting.plan import FitPlan, make_plan
from jaxem.fitting.starts import Neighbor
from jaxem.fitting.tasks import execute_plan
from jaxem.inputs.batch import Batch
from jaxem.inputs.condensing import condense_batch
from jaxem.inputs.parsing import parse_data
from jaxem.results.convergence_warning import emit_warning
from jaxem.results.fit_result import Fit, make_messages
from jaxem.runtime.compilation import use_float64
from jaxem.runtime.progress import show_progress


@use_float64
def fit_datasets(
    model: Model,
    data: DataLike | Batch,
    options: FitOptions,
    batched: bool = True,
    neighbor: Neighbor | None = None,
) -> Fit:
    """Return a batch of fits, with no warning. `data` may already be a `Batch`.

    Unless `batched` is set, `data` is one dataset, and invalid values raise ValueError. If
    `neighbor` is given, it provides every start.
    """
    plan = make_plan(model, condense_batch(model, parse_data(model, data, batched)), options)
    plan = plan.start_from(neighbor) if neighbor else plan
    with show_progress(len(plan.batch) * plan.restart_count, options.progress) as report_progress:
        return _build_fits(plan, execute_plan(plan, report_progress))


def fit_source(
    model: Model, sample: Batch, options: FitOptions, make_source: Callable[[FitPlan], DataSource]
) -> Fit:
    """Return the fit of one dataset whose rows are in a source. `sample` determines its starts."""
    plan = make_plan(model, sample, options)
    with show_progress(plan.restart_count, options.progress) as report_progress:
        outcome = MultistartOptimizer(plan, make_source(plan), report_progress).run()
    return _build_fits(plan, outcome)[0]


def warn_if_not_converged(fits: Fit, options: FitOptions) -> None:
    """Emit one warning for a fit or a batch. With ``tol=0``, MAX_STEPS is the expected status."""
    expected = [Status.CONVERGED, *[Status.MAX_STEPS] * (options.tol == 0)]
    if not fits.batched:
        if fits.status not in expected:
            emit_warning(f"The fit ended as {fits.status.name}. {fits.message}")
    elif lines := list(fits.tally(status for status in Status if status not in expected)):
        count = (~fits.converged).sum()
        emit_warning(f"{count:,} of {len(fits):,} fits did not converge. {' '.join(lines)}")


def _build_fits(plan: FitPlan, outcome: Outcome) -> Fit:
    has_diverged = outcome.status == DIVERGED
    status = np.where(has_diverged, Status.MAX_STEPS.value, outcome.status)
    messages = make_messages(status, outcome.issues, plan.batch.metadata)
    messages[has_diverged] = DIVERGENCE_ADVICE
    return Fit(
        model=plan.model,
        layout=plan.layout,
        params=_restore_fixed_values(plan, plan.layout.unflatten(outcome.point)),
        log_likelihood=outcome.objective - outcome.log_prior,
        objective=outcome.objective,
        status=status,
        n_steps=outcome.n_steps,
        n_likelihood_evaluations=outcome.n_evaluations,
        n_observations=outcome.n_observations,
        n_starts=outcome.n_starts,
        n_starts_at_maximum=outcome.n_starts_at_maximum,
        message=messages,
        history=_build_histories(plan, outcome),
        accelerator=plan.stages[0].settings.accelerator,
        dtype=np.dtype(plan.options.dtype),
        naming=plan.batch.metadata,
    )


def _build_histories(plan: FitPlan, outcome: Outcome) -> History | None:
    if outcome.history is None:
        return None
    history = build_history(plan.layout, *pad_history_tables(outcome.history), outcome.n_steps)
    return history._replace(params=_restore_fixed_values(plan, history.params))


def _restore_fixed_values(plan: FitPlan, params: Params) -> Params:
    """Undo the rounding of fixed entries by the conversion to the working units and back."""
    if not plan.layout.fixed:
        return params
    is_fixed = plan.layout.unflatten(~plan.layout.free)
    for name, exact in plan.init.items():
        rounded = getattr(params, name)
        exact = exact if exact.ndim == rounded.ndim else exact[:, None]  # a history has more axes
        is_restored = getattr(is_fixed, name) & ~np.isnan(rounded)
        params = params.replace(**{name: np.where(is_restored, exact, rounded)})
    return params
