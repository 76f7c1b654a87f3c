import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.mixture import GaussianMixture as SklearnGaussianMixture

import jaxem
from jaxem import Data
from jaxem.datasets import make_batch
from jaxem.fitting import multistart, search, summing_sources
from jaxem.runtime import device_profile
from jaxem.runtime.bucketing import group_by_length
from tests.helpers import (
    COVARIANCE_TYPES,
    THREE_COMPONENT_GMM,
    TWO_COMPONENT_GMM,
    assert_params,
    assert_same_fit,
    make_em_options,
)
from tests.reference_values import FAITHFUL_REFERENCE, LINKAGE_COUNTS, LINKAGE_MODEL, TOSSES

START = FAITHFUL_REFERENCE["full"]["start"]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("covariance_type", "row_count", "column_count", "k"),
    [
        *((covariance_type, 300, 5, 5) for covariance_type in COVARIANCE_TYPES),
        ("full", 9001, 3, 2),
        ("full", 900, 100, 2),
        ("tied", 500, 13, 2),
    ],
)
def test_em_steps_match_sklearn(covariance_type, row_count, column_count, k):
    values, _, start = make_batch(1, row_count, column_count, k, separation=4 / column_count**0.5)
    identity = np.eye(column_count)
    x = values[0]
    means = start["means"][0]
    unit_covariances = {
        "full": np.array([identity] * k),
        "tied": identity,
        "diag": np.ones((k, column_count)),
    }.get(covariance_type, np.ones(k))
    start |= {"means": means, "covariances": unit_covariances}
    fit = jaxem.fit(jaxem.GaussianMixture(k, covariance_type), x, init=start, **make_em_options(5))
    options = {
        "weights_init": start["weights"],
        "means_init": means,
        "precisions_init": unit_covariances,
    }
    sklearn_fit = SklearnGaussianMixture(
        k, covariance_type=covariance_type, tol=0, max_iter=5, reg_covar=0, **options
    ).fit(x)
    expected = {
        "weights": sklearn_fit.weights_,
        "means": sklearn_fit.means_,
        "covariances": sklearn_fit.covariances_,
    }
    assert_params(fit.params, expected, atol=1e-9)
    assert_allclose(fit.bic, sklearn_fit.bic(x), 1e-11)
    assert_allclose(jaxem.log_density(fit, x), sklearn_fit.score_samples(x), 1e-8)


def test_small_tiles_and_blocks_give_same_results(monkeypatch):
    datasets = make_batch(5, 1001, 2, 2).values
    expected = jaxem.fit_batch(TWO_COMPONENT_GMM, datasets, history=True, **make_em_options(8))
    report = jaxem.convergence(expected, datasets)
    labels = jaxem.predict(expected, datasets)

    config = jaxem.KernelConfig(
        2**10, group_elements=1, max_block_rows=100, resident_bytes=1, scan_step_overhead=0
    )
    small_profile = device_profile.DeviceProfile(config, 2**14, shares_host_memory=True)
    monkeypatch.setattr(device_profile, "CPU_PROFILE", small_profile)
    jax.clear_caches()
    try:
        tiled_fits = jaxem.fit_batch(
            TWO_COMPONENT_GMM, datasets, history=True, **make_em_options(8)
        )
        assert_same_fit(tiled_fits, expected)
        assert_allclose(tiled_fits.history.q, expected.history.q, 1e-12)
        assert_allclose(
            jaxem.convergence(tiled_fits, datasets).jacobian, report.jacobian, atol=1e-7
        )
        assert_array_equal(jaxem.predict(tiled_fits, datasets), labels)
    finally:
        jax.clear_caches()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_dataset_split_across_cores_matches_sklearn(monkeypatch, dtype):
    monkeypatch.setattr(summing_sources, "count_workers", lambda: 3)
    sources = []
    sum_at_points = summing_sources.MulticoreSource.sum_at_points
    monkeypatch.setattr(
        summing_sources.MulticoreSource,
        "sum_at_points",
        lambda *x: sources.append(x[0]) or sum_at_points(*x),
    )
    (x,), _, start = make_batch(1, 50_001, 8, 3)
    start["means"] = start["means"][0]
    fit = jaxem.fit(
        THREE_COMPONENT_GMM, x, init=start, dtype=dtype, history=True, **make_em_options(4)
    )
    assert len(sources[0].parts) == 4
    sklearn_init = {"weights_init": start["weights"], "means_init": start["means"]}
    sklearn_init["precisions_init"] = np.linalg.inv(start["covariances"])
    with pytest.warns(Warning, match="converge"):
        sklearn_fit = SklearnGaussianMixture(
            3, tol=0, max_iter=4, reg_covar=0, init_params="random", **sklearn_init
        ).fit(x)
    tolerance = 1e-9 if dtype == "float64" else 1e-4
    assert_allclose(fit.params.covariances, sklearn_fit.covariances_, atol=tolerance)
    assert_allclose(fit.history.log_likelihood[-1], sklearn_fit.score(x) * len(x), tolerance)


def test_only_best_run_continues_after_screening_phase(monkeypatch):
    datasets = make_batch(12, 200, 2, 3, separation=1.5).values
    monkeypatch.setattr(search, "SCREENING_MAX_STEPS", 6)
    monkeypatch.setattr(search, "_WAVE_SIZES", ())
    schedulers, make_scheduler = [], multistart.RunScheduler
    monkeypatch.setattr(
        multistart,
        "RunScheduler",
        lambda *x: schedulers.append(make_scheduler(*x)) or schedulers[0],
    )
    fits = jaxem.fit_batch(THREE_COMPONENT_GMM, datasets, history=True)
    (scheduler,) = schedulers
    run_steps = np.sort(scheduler.state.n_steps.reshape(-1, 12), axis=0)
    assert_array_equal(run_steps, [*[[6] * 12] * 3, fits.n_steps])
    assert fits.converged.all() and fits.n_steps.min() > 6
    assert (jaxem.convergence(fits, datasets).moved < 0.01).all()
    assert (np.isfinite(fits.history.log_likelihood).sum(1) == fits.n_steps + 1).all()


def test_history_after_several_waves_is_that_of_best_run():
    datasets = make_batch(12, 200, 2, 3, separation=1.5).values
    fits = jaxem.fit_batch(THREE_COMPONENT_GMM, datasets, history=True)
    assert fits.n_starts.max() >= 24
    for fit in fits:
        assert fit.history.log_likelihood[-1] == pytest.approx(fit.log_likelihood, abs=1e-8)
        assert (np.diff(fit.history.log_likelihood) > -1e-8).all()


def test_large_dataset_initialized_from_subsample_converges_in_float32():
    values, true_params, _ = make_batch(1, 200_000, 2, 2, seed=4)
    float64_fit = jaxem.fit(TWO_COMPONENT_GMM, values[0], dtype="float64")
    float32_fit = jaxem.fit(TWO_COMPONENT_GMM, values[0], dtype="float32")
    assert float64_fit.converged and float32_fit.converged
    assert float32_fit.log_likelihood == pytest.approx(float64_fit.log_likelihood, abs=1e-5)
    assert_allclose(float64_fit.params.means, sorted(true_params["means"][0].tolist()), atol=0.02)


def test_large_dataset_initialization_is_independent_of_batch():
    x = make_batch(1, 90_000, 1, 2).values[0]
    fits = jaxem.fit_batch(
        TWO_COMPONENT_GMM, [x[:65_000], x[:70_000], x], restarts=1, **make_em_options(1)
    )
    for fit, row_count in zip(fits[:2], (65_000, 70_000), strict=True):
        assert_same_fit(
            fit, jaxem.fit(TWO_COMPONENT_GMM, x[:row_count], restarts=1, **make_em_options(1))
        )


@pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")
def test_switch_from_float32_to_float64_causes_no_likelihood_decrease_or_cycle():
    fits = jaxem.fit_batch(
        THREE_COMPONENT_GMM, make_batch(200, 256, 2, 3).values, restarts=1, dtype="float32"
    )
    assert (fits.status == jaxem.Status.DEGENERATE).sum() == (~fits.converged).sum() <= 2
    assert fits.n_steps.max() < 1000


def test_fit_batch_broadcasts_dataset_over_weights_and_starts(faithful, rng):
    counts = rng.multinomial(272, np.full(272, 1 / 272), 3)
    weighted_fits = jaxem.fit_batch(TWO_COMPONENT_GMM, Data(faithful[None], weights=counts))
    starts = np.array(START["means"]) + rng.normal(0, 0.3, (3, 2, 2))
    multistart_fits = jaxem.fit_batch(
        TWO_COMPONENT_GMM, faithful[None], init=START | {"means": starts}, **make_em_options(3)
    )
    for i in range(3):
        assert_same_fit(
            weighted_fits[i], jaxem.fit(TWO_COMPONENT_GMM, faithful.repeat(counts[i], 0))
        )
        assert_same_fit(
            multistart_fits[i],
            jaxem.fit(
                TWO_COMPONENT_GMM, faithful, init=START | {"means": starts[i]}, **make_em_options(3)
            ),
        )
    assert jaxem.predict(multistart_fits, faithful[None]).shape == (3, 272)


def test_fit_batch_accepts_list_of_data_and_data_of_lists(faithful):
    weights = np.arange(100) % 3
    from_list_of_data = jaxem.fit_batch(
        TWO_COMPONENT_GMM, [Data(faithful[:100], weights), faithful]
    )
    from_data_of_lists = jaxem.fit_batch(
        TWO_COMPONENT_GMM, Data([faithful[:100], faithful], [weights, np.ones(272)])
    )
    assert_same_fit(from_list_of_data, from_data_of_lists, rtol=0)
    assert_array_equal(from_list_of_data.n_observations, [99, 272])


def test_fit_batch_accepts_counts_in_equivalent_shapes():
    counts = np.array([LINKAGE_COUNTS, [30, 5, 7, 9]])
    for batch in (counts, counts[:, :, None], counts[:, None], list(counts)):
        assert_same_fit(
            jaxem.fit_batch(LINKAGE_MODEL, batch)[1], jaxem.fit(LINKAGE_MODEL, counts[1])
        )


def test_length_bucketing_limits_bucket_count_and_padding(rng):
    lengths = np.exp(rng.uniform(np.log(100), np.log(10_000), 5000)).astype(int)
    buckets = group_by_length(lengths, row_width=6)
    assert len(buckets) <= 12
    assert_array_equal(np.sort(np.concatenate([ids for ids, _ in buckets])), np.arange(5000))
    assert all(lengths[ids].max() <= row_count for ids, row_count in buckets)
    assert sum(len(ids) * row_count for ids, row_count in buckets) < 1.2 * lengths.sum()


def test_fit_batch_preserves_dataset_order_across_buckets(rng):
    datasets = [rng.random(row_count) < 0.3 for row_count in (300_000, 5, 17, 300_001, 9)]
    fits = jaxem.fit_batch(jaxem.Coin(), datasets)
    assert_allclose(fits.params.p, [x.mean() for x in datasets], 1e-12)
    assert [len(log_density) for log_density in jaxem.log_density(fits, datasets)] == [
        len(x) for x in datasets
    ]


def test_new_values_options_and_similar_lengths_do_not_recompile(rng, compilations):
    model = jaxem.GaussianMixture(4, "diag")
    jaxem.fit_batch(model, make_batch(9, 200, 3, 4, separation=9).values)
    assert 0 < len(compilations) <= 8
    assert [event["fun_name"] for event in compilations].count("jit(run_round)") == 1
    compilations.clear()
    new_data = Data(
        make_batch(12, 230, 3, 4, separation=9, seed=1).values, 1 + rng.random((12, 230))
    )
    jaxem.fit_batch(jaxem.GaussianMixture(4, "diag"), new_data, tol=1e-7, seed=5, max_steps=900)
    assert compilations == []


def test_new_model_array_values_do_not_recompile(compilations):
    jaxem.fit(LINKAGE_MODEL, LINKAGE_COUNTS)
    compilations.clear()
    other_model = jaxem.GroupedMultinomial(
        [0, 1, 2, 3, 3], LINKAGE_MODEL.coefficients, LINKAGE_MODEL.exponents
    )
    jaxem.fit(other_model, LINKAGE_COUNTS)
    assert compilations == []


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_fit_kernels_lower_for_cuda(faithful, monkeypatch, dtype):
    from jaxem.fitting import preprocessing, ranking, rounds

    programs = {}

    def record_cuda_lowering(module, name):
        compiled = getattr(module, name)

        def lower_and_call(*arguments):
            traced = compiled.optimized.trace(*arguments)
            programs.setdefault(name, traced.lower(lowering_platforms=("cuda",)).as_text())
            return compiled(*arguments)

        monkeypatch.setattr(module, name, lower_and_call)

    for kernel in (
        (preprocessing, "standardize_tile"),
        (multistart, "compute_starts"),
        (rounds, "round_kernel"),
        (ranking, "evaluate_runs"),
    ):
        record_cuda_lowering(*kernel)
    jaxem.fit(
        TWO_COMPONENT_GMM, faithful, dtype=dtype, **make_em_options(3) | {"accelerator": "squarem"}
    )
    assert len(programs) == 4
    assert not any(
        "custom_call" in programs[name]
        for name in ("standardize_tile", "round_kernel", "evaluate_runs")
    )
    dot_operations = [
        line for line in programs["round_kernel"].splitlines() if "dot_general" in line
    ]
    assert dot_operations and all("HIGHEST" in line for line in dot_operations)
    assert ("f64" in programs["round_kernel"]) == (dtype == "float64")


def test_device_profile_scales_with_device_memory():
    class FakeGpu:
        platform = "gpu"

        def memory_stats(self):
            return {"bytes_limit": 60 * 2**30}

    gpu_profile = device_profile.get_device_profile(FakeGpu())
    cpu_elements = jaxem.get_kernel_config(jax.devices("cpu")[0]).group_elements
    assert (
        gpu_profile.kernel_config.group_elements == gpu_profile.call_elements > 1000 * cpu_elements
    )


@pytest.mark.parametrize(
    "capability, version, expected",
    [
        ("9.0", (0, 11, 2), True),
        ("10.0", (0, 12, 2), True),
        ("8.0", (0, 11, 2), False),
        ("12.0", (0, 11, 2), False),
        ("gfx942", (0, 11, 2), False),
        ("9.0", (0, 10, 2), False),
        ("9.0", (0, 13, 0), False),
    ],
)
def test_fused_kernels_need_a_supported_device_and_jax(capability, version, expected, monkeypatch):
    class FakeGpu:
        platform = "gpu"

        compute_capability = capability

        def memory_stats(self):
            return {"bytes_limit": 60 * 2**30}

    monkeypatch.setattr(jax, "__version_info__", version)
    assert device_profile.get_device_profile(FakeGpu()).has_fused_kernels == expected


def test_batch_history_is_padded_with_nan(faithful):
    fits = jaxem.fit_batch(THREE_COMPONENT_GMM, [faithful[:200], faithful], history=True)
    assert fits.n_steps[0] != fits.n_steps[1]
    assert_array_equal(np.isfinite(fits.history.log_likelihood).sum(1), fits.n_steps + 1)
    assert_array_equal(np.isfinite(fits.history.q).sum(1), fits.n_steps)
    for fit in fits:
        assert_allclose(fit.history.params.means[-1], fit.params.means, 1e-14)
        assert fit.history.q.shape == (fit.n_steps,)


def test_batch_result_supports_indexing_repr_and_pickle(faithful):
    fits = jaxem.fit_batch(TWO_COMPONENT_GMM, [faithful, faithful[:100], faithful[100:]])
    assert (len(fits), len(fits[1:]), len(fits[~fits.converged]), len(fits[[2, 0]])) == (3, 2, 0, 2)
    assert fits[-1].n_observations == 172
    assert isinstance(fits.params.means, np.ndarray)
    assert repr(fits).startswith("3 fits of GaussianMixture(2, covariance='full')\n  3 CONVERGED")
    assert "CONVERGED after" in repr(fits[0])
    assert "log-likelihood -1130.2640, BIC 2322.1917; 11 parameters, 272 obs" in repr(fits[0])
    unpickled = pickle.loads(pickle.dumps(fits))
    assert_same_fit(unpickled, fits, rtol=0)
    assert_array_equal(jaxem.predict(unpickled[0], faithful), jaxem.predict(fits[0], faithful))
    with pytest.raises(TypeError, match="of one dataset"):
        fits[0][0]


def test_mixture_of_gaussian_equals_gaussian_mixture(faithful):
    generic_fit = jaxem.fit(jaxem.Mixture(jaxem.Gaussian(), 2), faithful)
    gmm_fit = jaxem.fit(TWO_COMPONENT_GMM, faithful)
    assert_array_equal(generic_fit.params.covariance, gmm_fit.params.covariances)


def test_progress_bar_is_off_without_terminal_unless_requested(capsys):
    jaxem.fit_batch(jaxem.Coin(), [TOSSES] * 3)
    assert capsys.readouterr().err == ""
    jaxem.fit_batch(jaxem.Coin(), [TOSSES] * 3, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_import_and_fit_do_not_change_jax_config():
    code = (
        "import jax; before = dict(jax.config.values); import jaxem; "
        "jaxem.fit(jaxem.Coin(), [1, 0]); assert jax.config.values == before"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_main_module_prints_expected_results(capsys, monkeypatch):
    from jaxem import __main__ as demo

    monkeypatch.setattr(demo, "RESAMPLE_COUNT", 200)
    demo.run_coin_example()
    demo.run_old_faithful_example()
    output = capsys.readouterr().out
    assert "0.5, 0.65, 0.695, 0.7085, 0.71255" in output
    assert "limit     0.7142857" in output
    assert "0.3000000 by autodiff, 0.3000000 as" in output
    assert float(output.split()[-1]) < 1e-7
