"""Three studies of the rate of convergence, each of which saves a figure."""

import warnings

import numpy as np
from matplotlib.figure import Figure

import jaxem
from benchmarks.harness import save_figure
from examples.symmetric_mixture import SYMMETRIC, unit_sample

PLAIN_EM_OPTIONS = {"accelerator": None, "history": True}


def plot_coin_rate() -> None:
    """Plot the rate of the coin model against the fraction u / n of missing tosses."""
    n, missing_counts = 100, np.arange(1, 96)
    tosses = np.where(np.arange(n) >= n - missing_counts[:, None], np.nan, np.arange(n) % 4 > 0)[
        ..., None
    ]
    fits = jaxem.fit_batch(jaxem.Coin(), tosses, tol=1e-14, **PLAIN_EM_OPTIONS)
    predicted, observed = jaxem.convergence(fits, tosses).rate, jaxem.observed_rate(fits).rate
    errors = (abs(rate - missing_counts / n).max() for rate in (predicted, observed))
    print(
        "coin: the maximum deviation from u/n is {:.0e} predicted, {:.0e} observed".format(*errors)
    )

    axis = Figure(figsize=(5, 3.6)).subplots()
    axis.plot([0, 1], [0, 1], color="gray", linewidth=1, label="u / n")
    axis.plot(missing_counts[::3] / n, predicted[::3], "o", fillstyle="none", label="(3.24)")
    axis.plot(missing_counts[::3] / n, observed[::3], ".", label="observed")
    axis.set(xlabel="fraction of missing tosses", ylabel="rate")
    axis.legend()
    save_figure(axis.figure, "coin")


def plot_rate_by_separation() -> None:
    """Plot the rate of a mixture of two Gaussians against the distance between the means."""
    batch_size, row_count, rng = 3000, 500, np.random.default_rng(0)
    distance = np.linspace(1.5, 7, batch_size)
    means = distance[:, None, None] * np.array([[0], [1]])
    values = rng.normal(size=(batch_size, row_count, 1)) + distance[:, None, None] * (
        rng.random((batch_size, row_count, 1)) < 0.5
    )
    init = {"weights": [0.5, 0.5], "means": means, "covariances": np.ones((2, 1, 1))}
    fits = jaxem.fit_batch(
        jaxem.GaussianMixture(2), values, init=init, tol=1e-12, **PLAIN_EM_OPTIONS
    )
    predicted, observed = jaxem.convergence(fits, values).rate, jaxem.observed_rate(fits).rate
    error = abs(predicted - observed)[fits.converged]
    print(
        f"two Gaussians: {fits.converged.sum():,} of {batch_size:,} converged; the observed rate "
        f"is within {np.nanmedian(error):.0e} of the predicted rate at the median, and within "
        f"0.001 for {np.mean(error < 1e-3):.1%}"
    )

    left, right = Figure(figsize=(9, 3.6), layout="constrained").subplots(1, 2)
    left.plot(distance, predicted, ".", markersize=5, label="(3.24)")
    left.plot(distance, observed, ".", markersize=1, label="observed")
    left.set(xlabel="distance between the means, in standard deviations", ylabel="rate")
    left.legend(markerscale=3)
    right.plot(predicted, observed, ".", markersize=2)
    right.set(xlabel="rate by (3.24)", ylabel="observed rate")
    save_figure(left.figure, "separation")


def plot_sublinear_convergence() -> None:
    """Plot θ against the step for the ±θ mixture, whose rate at θ = 0 is 1."""
    x, step_count = unit_sample(), 20_000
    fit = jaxem.fit(SYMMETRIC, x, tol=0, max_steps=step_count, **PLAIN_EM_OPTIONS)
    print(f"±θ mixture: θ decays as t^-{jaxem.observed_rate(fit).exponent:.4f}")

    t, axis = np.arange(1, step_count + 1), Figure(figsize=(5, 3.6)).subplots()
    axis.loglog(t, fit.history.params.theta[1:], label="plain EM")
    axis.loglog(t, (1.5 / np.mean(x**4) / t) ** 0.5, "--", label="√(3 / (2 mean(x⁴) t))")
    axis.set(xlabel="step t", ylabel="θ")
    axis.legend()
    save_figure(axis.figure, "sublinear")


def main() -> None:
    warnings.simplefilter("ignore", jaxem.ConvergenceWarning)  # The output counts converged fits.
    plot_coin_rate()
    plot_rate_by_separation()
    plot_sublinear_convergence()
