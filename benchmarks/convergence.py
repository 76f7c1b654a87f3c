"""How far fits stop below the maximum that an independent optimizer reaches from them.

python -m benchmarks convergence [DATASET_COUNT] [MODEL_NAME ...]
"""

import multiprocessing
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxem
from benchmarks.convergence_cases import CASES, SCENARIOS, Scenario, generate_batch
from benchmarks.harness import CORE_COUNT, describe_environment, print_table
from benchmarks.reference_optimizer import ReferenceOptimizer
from jaxem import Data, Status
from jaxem.core.status import has_usable_estimate

DEFAULT_DATASET_COUNT = 500
TOL = 1e-5
MIN_WITHIN_TOL_FRACTION = 0.995
MAX_GAP = 100 * TOL
MAX_UNFINISHED_FRACTION = 0.01
MIN_DIVERGENT_MAGNITUDE = 30

COLUMNS = (
    "fits",
    "CONVERGED",
    "within tol",
    "largest gap",
    "CONVERGED, collapses",
    "MAX_STEPS with a maximum",
    "MAX_STEPS without one",
    "failed",
    "median steps",
)


class Audit(NamedTuple):
    """The results of one scenario. Each array has one entry for each dataset.

    Attributes:
        statuses: the status of the fit.
        gaps: the reference optimizer's gain over the fit, which is NaN if the fit failed.
        n_steps: the steps of the fit.
        is_collapsed: whether the reference optimizer reached an unbounded likelihood.
        has_maximum: false if `is_collapsed`, or if that optimizer confirms infinite parameters.
        fit_seconds: the duration of `fit_batch`, including any compilation.
        reference_seconds: the same for the reference optimizer.
    """

    statuses: np.ndarray
    gaps: np.ndarray
    n_steps: np.ndarray
    is_collapsed: np.ndarray
    has_maximum: np.ndarray
    fit_seconds: float
    reference_seconds: float

    @property
    def converged_gaps(self) -> np.ndarray:
        """The gaps of the CONVERGED fits, except those from which the likelihood is unbounded."""
        return self.gaps[(self.statuses == Status.CONVERGED) & ~self.is_collapsed]


class FittedScenario(NamedTuple):
    """A batch, its fits, and their warm starts if any."""

    data: Data
    init: jaxem.Params | None
    fits: jaxem.Fit
    seconds: float


def fit_scenarios(
    name: str, dataset_count: int, **fit_options: Any
) -> dict[Scenario, FittedScenario]:
    """Fit every scenario of ``CASES[name]``, with `fit_options` as keywords of `fit_batch`."""
    case = CASES[name]

    def fit_scenario(data: Data, init: jaxem.Params | None = None) -> FittedScenario:
        start_time = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=jaxem.ConvergenceWarning):
            fits = jaxem.fit_batch(case.model, data, init=init, progress=False, **fit_options)
        return FittedScenario(data, init, fits, time.perf_counter() - start_time)

    results = {x: fit_scenario(generate_batch(case, x, dataset_count)) for x in case.scenarios}
    results["warm"] = fit_scenario(*_select_warm_starts(list(results.values())))
    return results


def _select_warm_starts(scenarios: Sequence[FittedScenario]) -> tuple[Data, jaxem.Params]:
    """Return datasets and other datasets' fits, cycling through all pairs of `scenarios`."""
    scenario_count, dataset_count = len(scenarios), len(scenarios[0].fits)
    is_usable = has_usable_estimate([scenario.fits.status for scenario in scenarios])
    rng, pairs = np.random.default_rng(0), []
    for index in range(dataset_count):
        source, target = divmod(index % scenario_count**2, scenario_count)
        candidates = np.argwhere(is_usable & (np.arange(dataset_count) != index))
        if not len(candidates):
            raise ValueError(f"dataset_count={dataset_count} gives too few usable warm starts.")
        is_preferred = candidates[:, 0] == source
        source, source_index = rng.choice(candidates[is_preferred | ~is_preferred.any()])
        init = scenarios[source].fits[source_index].params
        pairs.append((_get_dataset(scenarios[target].data, index), init))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *pairs)


def _get_dataset(batch: Data, index: int) -> Data:
    return jax.tree.map(lambda array: array[index], batch)


def _get_preserved_zeros(scenario: FittedScenario, index: int) -> dict[str, np.ndarray]:
    """Return masks of the zeros in `init` that the manual guarantees to remain 0."""
    field_names = {jaxem.HiddenMarkov: "transition", jaxem.MixtureProportions: "weights"}
    name = field_names.get(type(scenario.fits.model))
    if scenario.init is None or name is None:
        return {}
    return {name: getattr(scenario.init, name)[index] == 0}


def _has_grown(start: jaxem.Params, end: jaxem.Params) -> bool:
    """Return whether the largest entry of some field is large, and has at least doubled."""
    magnitudes = jax.tree.map(lambda x: abs(x).max(), (start, end))
    pairs = zip(*map(jax.tree.leaves, magnitudes), strict=True)
    return any(new > max(2 * old, MIN_DIVERGENT_MAGNITUDE) for old, new in pairs)


def audit_scenario(scenario: FittedScenario, optimizer: ReferenceOptimizer) -> Audit:
    """Run the reference optimizer from every usable fit of `scenario`."""
    fits, start_time = scenario.fits, time.perf_counter()
    gaps, is_collapsed = np.full(len(fits), np.nan), np.zeros(len(fits), bool)
    indices = np.flatnonzero(has_usable_estimate(fits.status))
    results = optimizer.maximize(
        [fits[index].params for index in indices],
        [_get_dataset(scenario.data, index) for index in indices],
        [_get_preserved_zeros(scenario, index) for index in indices],
    )
    maxima = np.array([result.log_likelihood for result in results])
    gaps[indices] = np.maximum(maxima - fits.log_likelihood[indices], 0)
    is_collapsed[indices] = [result.is_collapsed for result in results]
    is_divergent = np.zeros(len(fits), bool)
    is_divergent[indices] = [
        "infinite" in fits.message[index] and _has_grown(fits[index].params, result.params)
        for index, result in zip(indices, results, strict=True)
    ]
    return Audit(
        statuses=fits.status,
        gaps=gaps,
        n_steps=fits.n_steps,
        is_collapsed=is_collapsed,
        has_maximum=~(is_collapsed | is_divergent),
        fit_seconds=scenario.seconds,
        reference_seconds=time.perf_counter() - start_time,
    )


def audit_model(
    name: str, dataset_count: int = DEFAULT_DATASET_COUNT, **fit_options: Any
) -> dict[Scenario, Audit]:
    """Audit every scenario of ``CASES[name]``, with `fit_options` as keywords of `fit_batch`."""
    scenarios = fit_scenarios(name, dataset_count, **fit_options)
    fits = scenarios["interior"].fits
    optimizer = ReferenceOptimizer(fits.model, fits.layout)
    return {key: audit_scenario(scenario, optimizer) for key, scenario in scenarios.items()}


def merge_audits(audits: Sequence[Audit]) -> Audit:
    """Concatenate the arrays of `audits`, and add their durations."""
    return jax.tree.map(lambda *x: np.concatenate(x) if np.ndim(x[0]) else sum(x), *audits)


def _format_row(label: str, audit: Audit) -> list[object]:
    is_converged, is_unfinished = (
        audit.statuses == x for x in (Status.CONVERGED, Status.MAX_STEPS)
    )
    return [
        label,
        len(audit.statuses),
        is_converged.sum(),
        (audit.converged_gaps <= TOL).sum(),
        f"{audit.converged_gaps.max(initial=0):.1e}",
        (is_converged & audit.is_collapsed).sum(),
        (is_unfinished & audit.has_maximum).sum(),
        (is_unfinished & ~audit.has_maximum).sum(),
        (~is_converged & ~is_unfinished).sum(),
        f"{np.median(audit.n_steps):.0f}",
    ]


def _format_requirements(audit: Audit) -> Iterator[list[str]]:
    within_tol = np.mean(audit.converged_gaps <= TOL)
    largest_gap = audit.converged_gaps.max(initial=0)
    statuses = audit.statuses[audit.has_maximum & has_usable_estimate(audit.statuses)]
    unfinished = np.mean(statuses == Status.MAX_STEPS)
    for requirement, measurement, is_met in (
        (
            f"At least {MIN_WITHIN_TOL_FRACTION:.1%} of CONVERGED fits are within {TOL:g}",
            f"{within_tol:.2%}",
            within_tol >= MIN_WITHIN_TOL_FRACTION,
        ),
        (f"No gap exceeds {MAX_GAP:g}", f"{largest_gap:.1e}", largest_gap <= MAX_GAP),
        (
            f"At most {MAX_UNFINISHED_FRACTION:.0%} of fits with a maximum end as MAX_STEPS",
            f"{unfinished:.2%}",
            unfinished <= MAX_UNFINISHED_FRACTION,
        ),
    ):
        yield [requirement, measurement, "yes" if is_met else "no"]


def _audit_in_subprocesses(
    names: Sequence[str], dataset_count: int
) -> Iterator[tuple[str, Mapping[Scenario, Audit]]]:
    # Each model gets a new process, because a process can map only about 120 compiled programs.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(CORE_COUNT, 2), context, max_tasks_per_child=1) as executor:
        futures = {executor.submit(audit_model, name, dataset_count): name for name in names}
        for future in as_completed(futures):
            yield futures[future], future.result()


def main(*arguments: str) -> None:
    """Print a row for each model, the totals by scenario, and the requirements."""
    names = list(arguments)
    dataset_count = int(names.pop(0)) if names and names[0].isdecimal() else DEFAULT_DATASET_COUNT
    if dataset_count < 2:
        raise SystemExit(f"DATASET_COUNT must be at least 2, not {dataset_count}.")
    if unknown_names := [name for name in names if name not in CASES]:
        raise SystemExit(f"Unknown models {unknown_names}. The models are {', '.join(CASES)}.")
    print(describe_environment("scipy"))
    audits: dict[Scenario, list[Audit]] = {scenario: [] for scenario in SCENARIOS}

    def iterate_model_rows() -> Iterator[list[object]]:
        for name, results in _audit_in_subprocesses(names or list(CASES), dataset_count):
            for scenario, audit in results.items():
                audits[scenario].append(audit)
            yield _format_row(name, merge_audits(list(results.values())))

    print_table(("model", *COLUMNS), iterate_model_rows())
    totals: dict[str, Audit] = {key: merge_audits(x) for key, x in audits.items() if x}
    totals["all"] = merge_audits(list(totals.values()))
    print_table(("scenario", *COLUMNS), (_format_row(*item) for item in totals.items()))
    print_table(("requirement", "measured", "met"), _format_requirements(totals["all"]))
