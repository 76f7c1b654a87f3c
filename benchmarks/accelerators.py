"""Run time and step counts of each accelerator from identical initial parameters."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure

import jaxem
from benchmarks import families
from benchmarks.harness import describe_environment, print_table, save_figure, time_calls
from examples.symmetric_mixture import SYMMETRIC
from jaxem.datasets import make_batch

ACCELERATORS = {"plain": None, **{name: name for name in ("squarem", "anderson", "quasi-newton")}}
BATCH_SIZE = 512


def generate_workloads() -> Iterator[tuple[str, jaxem.Model, np.ndarray | jaxem.Data]]:
    rng = np.random.default_rng(0)
    yield "3 Gaussians", jaxem.GaussianMixture(3), make_batch(BATCH_SIZE, 512, 2, 3).values
    overlapping = make_batch(BATCH_SIZE, 512, 2, 3, separation=1.5).values
    for covariance in ("full", "tied", "diag", "spherical"):
        yield f"3 overlapping, {covariance}", jaxem.GaussianMixture(3, covariance), overlapping
    missing = rng.random((BATCH_SIZE, 500, 1)) < rng.uniform(0.5, 0.98, (BATCH_SIZE, 1, 1))
    yield "coin", jaxem.Coin(), np.where(missing, np.nan, rng.random(missing.shape) < 0.7)
    recessive = jaxem.GroupedMultinomial([0, 0, 1], [1, 2, 1], [[2, 0], [1, 1], [0, 2]])
    yield "rare recessive allele", recessive, rng.multinomial(5000, [0.999, 0.001], BATCH_SIZE)
    yield "±θ mixture at θ = 0", SYMMETRIC, rng.normal(size=(BATCH_SIZE, 200, 1))
    for workload in families.generate_workloads(BATCH_SIZE, 200):
        yield workload.name, workload.model, workload.data


def main() -> None:
    warnings.simplefilter("ignore", jaxem.ConvergenceWarning)  # The table counts these fits.
    print(describe_environment())
    rows, step_counts = [], {name: [] for name in ACCELERATORS}
    for label, model, data in generate_workloads():
        rows.append([label])
        for name, accelerator in ACCELERATORS.items():
            run_fit = partial(jaxem.fit_batch, model, data, restarts=1, accelerator=accelerator)
            _, seconds, fits = time_calls(run_fit, min_seconds=0.3)
            max_steps_count = np.sum(fits.status == jaxem.Status.MAX_STEPS)
            cell = f"{seconds * 1e3:,.0f} ms; {np.median(fits.n_steps):.0f}, {fits.n_steps.max():,}"
            rows[-1].append(cell + (f" ({max_steps_count})" if max_steps_count else ""))
            step_counts[name].append(fits.n_steps)
    print(f"\n{BATCH_SIZE} datasets: time; median and maximum steps (fits that reached max_steps)")
    print_table(["workload", *ACCELERATORS], rows)

    axis = Figure(figsize=(5.5, 3.6)).subplots()
    for name, counts in step_counts.items():
        sorted_counts = np.sort(np.concatenate(counts))
        axis.loglog(
            sorted_counts, np.linspace(1, 0, len(sorted_counts), endpoint=False), label=name
        )
    axis.set(xlabel="evaluations of the EM map", ylabel="fraction of fits still running")
    axis.legend()
    save_figure(axis.figure, "accelerators")
