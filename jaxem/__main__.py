"""A demonstration. Run it with ``python -m jaxem``."""

import time

import jax
import numpy as np

import jaxem

RESAMPLE_COUNT = 10_000


def run_coin_example() -> None:
    """Print the iterates and the convergence rate of plain EM for a coin with missing tosses."""
    tosses = [1] * 5 + [0] * 2 + [np.nan] * 3
    fit = jaxem.fit(
        jaxem.Coin(), tosses, init={"p": 0.5}, accelerator=None, history=True, tol=1e-14
    )
    report = jaxem.convergence(fit, tosses)
    assert fit.history is not None and report.missing_fraction is not None
    print("A coin: 5 heads, 2 tails and 3 missing tosses")
    print(f"  iterates  {', '.join(f'{p:.6g}' for p in fit.history.params.p[:7])}, ...")
    print(f"  limit     {fit.params.p:.7f} (5/7 = {5 / 7:.7f})")
    print(
        f"  rate      {report.rate:.7f} by autodiff, {report.missing_fraction[0, 0]:.7f} "
        "as I_m / I_c (3/10 of the tosses are missing)"
    )


def run_old_faithful_example() -> None:
    """Fit resamples of Old Faithful in one batch, and print the speed, intervals and rates."""
    eruptions = jaxem.datasets.faithful()
    row_count = len(eruptions)
    probabilities = np.full(row_count, 1 / row_count)
    counts = np.random.default_rng(0).multinomial(row_count, probabilities, RESAMPLE_COUNT)
    resamples, model = jaxem.Data(eruptions[None], weights=counts), jaxem.GaussianMixture(2)

    print(f"\nOld Faithful (Azzalini and Bowman, 1990): {RESAMPLE_COUNT:,} resamples in one call")
    print(f"  device       {jax.devices()[0].device_kind}", flush=True)
    for call in ("first call, with compilation", "second call"):
        start_time = time.perf_counter()
        fits = jaxem.fit_batch(model, resamples)
        fits_per_second = RESAMPLE_COUNT / (time.perf_counter() - start_time)
        print(f"  fits/second  {fits_per_second:,.0f} in the {call}", flush=True)
    print(f"  converged    {fits.converged.sum():,}")

    print("\n  95% intervals   short eruptions      long eruptions")
    params = fits[fits.converged].params
    columns = {
        "weight": params.weights,
        "minutes": params.means[..., 0],
        "wait": params.means[..., 1],
    }
    for name, values in columns.items():
        bounds = np.percentile(values, [2.5, 97.5], axis=0).T
        print(f"  {name:14}" + "   ".join(f"{low:7.3f} to {high:7.3f}" for low, high in bounds))

    report = jaxem.convergence(fits, resamples)
    low, median, high = np.nanpercentile(report.rate, [2.5, 50, 97.5])
    print(f"\n  rates        median {median:.3f}; 95% lie between {low:.3f} and {high:.3f}")
    print(f"  (3.24)       largest discrepancy {np.nanmax(report.discrepancy):.1e}")


if __name__ == "__main__":
    run_coin_example()
    run_old_faithful_example()
