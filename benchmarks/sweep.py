"""Timings of every public function, model and interface, on shapes that were not used for tuning.

Each measurement that reports peak memory runs in a separate process.
"""

import resource
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import jax
import numpy as np

import jaxem
from benchmarks import mixture_implementations as implementations
from benchmarks.harness import (
    CORE_COUNT,
    describe_environment,
    print_table,
    run_in_subprocess,
    time_calls,
)
from benchmarks.mixture_implementations import STEP_COUNT, InitialParams
from jaxem import Data, GaussianMixture, HiddenMarkov, Mixture
from jaxem.datasets import faithful, make_batch

T = TypeVar("T")

PLAIN_EM_OPTIONS = {"tol": 0, "max_steps": STEP_COUNT, "accelerator": None}
# A baseline's time is extrapolated from about this many datasets × rows × columns × components.
BASELINE_ELEMENT_COUNT = 10**6

# Datasets, rows, columns, components.
SHAPES = [
    (1, 100, 1, 2),
    (1, 3000, 13, 7),
    (1, 1_000_000, 3, 5),
    (1, 30_000, 64, 2),
    (1, 50_000, 5, 64),
    (100, 300, 5, 3),
    (100, 1500, 13, 6),
    (100, 700, 64, 2),
    (3000, 90, 3, 2),
    (100_000, 20, 1, 2),
]
VARIANTS = [(SHAPES[5], name) for name in ("float32", "weights", "10% missing")]
VARIANTS += [((100, 200, 13, 2), "10% missing")]
BASELINE_LABELS = {"sklearn": "scikit-learn", "textbook_missing": "textbook, missing values"}


def profile_calls(
    function: Callable[[], T], min_seconds: float = 0.5
) -> tuple[float, float, int, T]:
    """Return the cold and warm seconds, the number of compilations, and the result."""
    events: list[str] = []

    def record_event(name: str, *_: object, **__: object) -> None:
        events.append(name)

    warnings.simplefilter("ignore")
    jax.monitoring.register_event_duration_secs_listener(record_event)
    cold_seconds, warm_seconds, result = time_calls(function, min_seconds)
    jax.monitoring.unregister_event_duration_listener(record_event)
    return (
        cold_seconds,
        warm_seconds,
        sum(event.endswith("backend_compile_duration") for event in events),
        result,
    )


def measure_operation_costs() -> tuple[float, float]:
    """Return the seconds per FLOP of a large matrix product and per exponential, on all cores."""
    matrix, x = np.ones((1500, 1500)), np.linspace(-9, 0, 4096)
    return (
        time_calls(lambda: matrix @ matrix, 0.5).warm_seconds / 2 / 1500**3,
        time_calls(lambda: np.exp(x), 0.1).warm_seconds / 4096 / CORE_COUNT,
    )


def _make_datasets(shape: tuple[int, ...], variant: str) -> tuple[np.ndarray, InitialParams]:
    values, _, init = make_batch(*shape)
    if variant == "10% missing":
        values[np.random.default_rng(1).random(values.shape) < 0.1] = np.nan
    return values, init


def _profile_jaxem(
    shape: tuple[int, ...], variant: str
) -> tuple[float, float, int, float, np.ndarray]:
    """Return the cold and warm seconds, the compilations, the peak GiB and the log-likelihoods."""
    (values, init), rng = _make_datasets(shape, variant), np.random.default_rng(1)
    data = Data(values, rng.integers(1, 4, values.shape[:2]) if variant == "weights" else None)
    options = PLAIN_EM_OPTIONS | {
        "init": init,
        "dtype": "float32" if variant == "float32" else "float64",
    }
    *measurements, fits = profile_calls(
        lambda: jaxem.fit_batch(GaussianMixture(shape[3]), data, **options)
    )
    return (
        *measurements,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        fits.log_likelihood,
    )


def _time_baseline(name: str, shape: tuple[int, ...], variant: str) -> tuple[float, np.ndarray]:
    """Return the extrapolated seconds for the batch, and the log-likelihoods of the subset."""
    values, init = _make_datasets(shape, variant)
    dataset_count = min(
        max(BASELINE_ELEMENT_COUNT // int(np.prod(shape[1:])), 2),
        30 if name == "sklearn" else 10**6,
    )
    time_steps = partial(
        getattr(implementations, f"time_{name}_steps"),
        values[:dataset_count],
        init | {"means": init["means"][:dataset_count]},
    )
    implementations.MIN_TIMING_SECONDS = 0.2
    timing = time_steps()
    return timing.warm_seconds * len(values) / len(timing.result), timing.result


def compare_shapes() -> Iterator[list[str | int]]:
    flop_seconds, exp_seconds = run_in_subprocess(measure_operation_costs)
    for shape, variant in [*((shape, "") for shape in SHAPES), *VARIANTS]:
        batch_size, row_count, d, k = shape
        cold_seconds, warm_seconds, compilation_count, peak_gib, log_likelihoods = (
            run_in_subprocess(_profile_jaxem, shape, variant)
        )
        baseline_names = (
            ["sklearn", "textbook"]
            if batch_size * row_count > 1e4 and row_count * k < 3e6
            else ["sklearn"]
        )
        baseline_names = ["textbook_missing"] if "missing" in variant else baseline_names
        baseline_results = {
            name: run_in_subprocess(_time_baseline, name, shape, variant) for name in baseline_names
        }
        name, (baseline_seconds, baseline_scores) = min(
            baseline_results.items(), key=lambda item: item[1][0]
        )
        if variant != "weights":  # No baseline accepts weights, so its log-likelihood differs.
            tolerance = (1e-4 if variant == "float32" else 1e-7) * row_count
            assert (
                np.nanmedian(abs(baseline_scores - log_likelihoods[: len(baseline_scores)]))
                < tolerance
            ), shape
        lower_bound_seconds = (
            batch_size
            * row_count
            * STEP_COUNT
            * k
            * (2 * (d + 1) * (d + 2) * flop_seconds + exp_seconds)
        )
        label = f"{batch_size:,} × {row_count:,} × {d}, {k}" + f", {variant}" * bool(variant)
        cells = (
            f"{cold_seconds:.1f}",
            compilation_count,
            f"{peak_gib:.1f}",
            *(
                f"{1e3 * seconds:,.1f}"
                for seconds in (warm_seconds, lower_bound_seconds, baseline_seconds)
            ),
        )
        yield [
            label,
            *cells,
            BASELINE_LABELS.get(name, name),
            f"**{baseline_seconds / warm_seconds:.1f}x**",
        ]


def compare_interfaces() -> list[list[str]]:
    import pandas as pd
    from sklearn import mixture

    from jaxem import sklearn

    def compare_timings(
        name: str, jaxem_call: Callable[[], object], sklearn_call: Callable[[], object]
    ) -> list[str]:
        (cold_seconds, warm_seconds, compilation_count, _), sklearn_seconds = (
            profile_calls(jaxem_call),
            time_calls(sklearn_call, 0.5).warm_seconds,
        )
        return [
            name,
            f"{cold_seconds:.1f}",
            str(compilation_count),
            f"{warm_seconds * 1e3:.2f}",
            f"{sklearn_seconds * 1e3:.2f}",
            f"**{sklearn_seconds / warm_seconds:.1f}x**",
        ]

    model, rows = GaussianMixture(2), []
    for row_count in (100, 100_000):
        x = make_batch(1, row_count, 3, 2, seed=3).values[0]
        frame, baseline = (
            pd.DataFrame(x, columns=list("abc")),
            mixture.GaussianMixture(2, random_state=0),
        )
        estimator, fit = sklearn.GaussianMixture(2, n_init=1), jaxem.fit(model, x, restarts=1)
        assert fit.log_likelihood > baseline.fit(x).score(x) * row_count - 1e-4
        jax.clear_caches()
        jitted_fit = jax.jit(
            lambda x: jaxem.core.run(model, jaxem.core.init(model, jax.random.key(0), x), x)
        )
        calls = {
            "`fit`, one run": partial(jaxem.fit, model, x, restarts=1),
            "`fit`, one run, data frame": partial(jaxem.fit, model, frame, restarts=1),
            "estimator, one run": partial(estimator.fit, x),
            "`core.run`, one run": lambda x=x, jitted_fit=jitted_fit: jax.block_until_ready(
                jitted_fit(x)
            ),
            "`fit`, three runs": partial(jaxem.fit, model, x),
        }
        with jax.enable_x64(True):
            rows += [
                compare_timings(f"{row_count:,}: {name}", call, partial(baseline.fit, x))
                for name, call in calls.items()
            ]
        for jaxem_name, sklearn_name in (
            ("predict", "predict"),
            ("posterior", "predict_proba"),
            ("log_density", "score_samples"),
        ):
            rows += [
                compare_timings(
                    f"{row_count:,}: `{jaxem_name}`",
                    partial(getattr(jaxem, jaxem_name), fit, x),
                    partial(getattr(baseline, sklearn_name), x),
                )
            ]
    return rows


def measure_overheads() -> list[list[str]]:
    import pandas as pd
    import polars as pl

    rng, model, options = (
        np.random.default_rng(0),
        GaussianMixture(2),
        {"restarts": 1, **PLAIN_EM_OPTIONS},
    )

    def compare_timings(
        name: str, call: Callable[[], object], reference_call: Callable[[], object]
    ) -> list[str]:
        (_, seconds, compilation_count, _), reference_seconds = (
            profile_calls(call, 1.5),
            profile_calls(reference_call, 1.5)[1],
        )
        return [
            name,
            str(compilation_count),
            f"{seconds:.3f} / {reference_seconds:.3f}",
            f"**{seconds / reference_seconds:.2f}**",
        ]

    def make_ragged_batch(lengths: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        x = rng.normal(size=(lengths.sum(), 2)) + 5 * (rng.random((lengths.sum(), 1)) < 0.4)
        return x, np.split(x, lengths.cumsum()[:-1])

    x, ragged = make_ragged_batch(np.exp(rng.uniform(np.log(30), np.log(3000), 3000)).astype(int))
    equal_length = x[: len(x) // 3000 * 3000].reshape(3000, -1, 2)
    calls = (partial(jaxem.fit_batch, model, batch, **options) for batch in (ragged, equal_length))
    rows = [compare_timings("3,000 lengths from 30 to 3,000 / equal lengths", *calls)]
    x, ragged = make_ragged_batch(lengths := rng.integers(50, 250, 10_000))
    columns = {
        "key": np.repeat([f"site {i}" for i in range(10_000)], lengths),
        "a": x[:, 0],
        "b": x[:, 1],
    }
    for library in (pd, pl):
        run_fit_groups = partial(jaxem.fit_groups, model, library.DataFrame(columns), "key")
        rows += [
            compare_timings(
                f"`fit_groups` on 10,000 groups in {library.__name__} / `fit_batch`",
                run_fit_groups,
                partial(jaxem.fit_batch, model, ragged),
            )
        ]
    return rows


def time_jaxem_first_call(cache_directory: str | None) -> float:
    if cache_directory:
        jaxem.cache_compilations(cache_directory)
    jax.numpy.zeros(1).block_until_ready()
    start_time = time.perf_counter()
    jaxem.fit(GaussianMixture(2), faithful())
    return time.perf_counter() - start_time


def time_textbook_first_call() -> float:
    jax.numpy.zeros(1).block_until_ready()
    init = {
        "weights": np.full(2, 0.5),
        "means": np.array([[[2.0, 55], [4, 80]]]),
        "covariances": np.stack([np.eye(2)] * 2),
    }
    implementations.MIN_TIMING_SECONDS, implementations.VECTOR_WIDTHS = 0.01, (256,)
    return implementations.time_textbook_steps(faithful()[None], init, 1e-7, 5000).cold_seconds


def compare_first_calls() -> Iterator[list[str]]:
    textbook_seconds = min(run_in_subprocess(time_textbook_first_call) for _ in range(2))
    with tempfile.TemporaryDirectory() as directory:
        run_in_subprocess(time_jaxem_first_call, directory)
        for name, cache_directory in (("no cache", None), ("`cache_compilations`", directory)):
            seconds = min(
                run_in_subprocess(time_jaxem_first_call, cache_directory) for _ in range(2)
            )
            yield [
                name,
                f"{seconds:.2f} / {textbook_seconds:.2f}",
                f"**{seconds / textbook_seconds:.1f}**",
            ]


def _make_workloads() -> dict[str, tuple[jaxem.Model, np.ndarray | Data]]:
    rng, shape = np.random.default_rng(0), (100, 150)
    states = np.cumsum(rng.random((*shape, 1)) < 0.1, axis=1) % 2
    x, z = rng.normal(size=(*shape, 3)) + 4 * states, rng.normal(size=(*shape, 1))
    incomplete, counts = np.where(rng.random(x.shape) < 0.1, np.nan, x), rng.poisson(2 + 9 * states)
    groups = np.arange(150)[None] // 10
    return {
        "`GaussianMixture`, missing values": (GaussianMixture(2), incomplete),
        "`StudentT`": (jaxem.StudentT(4), x),
        "`FactorAnalysis`": (jaxem.FactorAnalysis(1), x),
        "`Regression`, 2": (Mixture(jaxem.Regression(), 2), Data(x[..., :1] + z, covariates=z)),
        "`Poisson`, `PointMass`": (Mixture([jaxem.PointMass(), jaxem.Poisson()]), counts * states),
        "`NegativeBinomial`": (jaxem.NegativeBinomial(), counts),
        "`Binomial`, 2": (Mixture(jaxem.Binomial(40), 2), counts),
        "`Categorical`, 2": (Mixture(jaxem.Categorical(3), 2), np.digitize(x, [1, 3])),
        "`Gamma`, `Uniform`": (Mixture([jaxem.Gamma(), jaxem.Uniform()]), np.exp(x / 4)),
        "`HiddenMarkov`": (HiddenMarkov(jaxem.Gaussian(), 2), x),
        "`LinearGaussianSSM`": (jaxem.LinearGaussianSSM(1), x),
        "`LinearMixedModel`": (
            jaxem.LinearMixedModel(),
            Data(x[..., :1], covariates=z, groups=groups),
        ),
        "`MixtureProportions`": (
            jaxem.MixtureProportions(),
            np.exp(-((x[..., :1] - [0, 2, 4]) ** 2) / 2),
        ),
        "`Coin`": (jaxem.Coin(), states + 0 * incomplete[..., :1]),
    }


FUNCTION_NAMES = [
    "fit_batch",
    "predict",
    "posterior",
    "log_density",
    "evaluate",
    "sample",
    "standard_errors",
    "convergence",
    "bootstrap",
    "impute",
]


def _time_public_functions(workload_name: str) -> list[str]:
    model, data = _make_workloads()[workload_name]
    cold_seconds, warm_seconds, _, fits = profile_calls(lambda: jaxem.fit_batch(model, data), 0.1)
    design = (
        {key: array[0] for key, array in data.arrays().items() if key != "values"}
        if isinstance(data, Data)
        else {}
    )
    custom_calls = {
        "evaluate": partial(jaxem.evaluate, model, fits.params, data),
        "sample": partial(jaxem.sample, model, fits.params, 150, **design),
        "bootstrap": partial(jaxem.bootstrap, fits, data, 10, parametric=model.unit == "sequence"),
        "impute": partial(jaxem.impute, fits, data, 5),
    }
    cells = [f"{cold_seconds:.1f} / {warm_seconds * 1e3:.0f}"]
    for function_name in FUNCTION_NAMES[1:]:
        try:
            cold_seconds, warm_seconds, *_ = profile_calls(
                custom_calls.get(function_name)
                or partial(getattr(jaxem, function_name), fits, data),
                0.05,
            )
            cells.append(f"{cold_seconds:.1f} / {warm_seconds * 1e3:.0f}")
        except (NotImplementedError, TypeError):  # The model does not support this function.
            cells.append("")
    return [workload_name, *cells]


def main() -> None:
    print(describe_environment("scikit-learn"), f"\n{STEP_COUNT} plain EM steps")
    print_table(
        [
            "datasets × rows × columns, components",
            "cold, s",
            "compilations",
            "peak, GiB",
            "warm, ms",
            "lower bound, ms",
            "baseline, ms",
            "baseline",
            "speedup",
        ],
        compare_shapes(),
    )
    print_table(
        ["rows: call", "cold, s", "compilations", "warm, ms", "scikit-learn, ms", "speedup"],
        run_in_subprocess(compare_interfaces),
    )
    print_table(
        ["workload / reference", "compilations", "seconds", "time ratio"],
        run_in_subprocess(measure_overheads),
    )
    print_table(["first fit", "jaxem / textbook, s", "time ratio"], compare_first_calls())
    print("\n100 datasets of 150 rows: cold seconds / warm milliseconds")
    print_table(
        ["model", *(f"`{name}`" for name in FUNCTION_NAMES)],
        (run_in_subprocess(_time_public_functions, name) for name in _make_workloads()),
    )
