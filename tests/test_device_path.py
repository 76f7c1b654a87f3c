"""A fit whose data and runs stay on a device gives the results of a CPU, with few transfers."""

import warnings
from dataclasses import replace
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from jaxem.analysis import row_kernels
from jaxem.fitting import data_sources, rounds, search
from jaxem.fusion import kernel
from jaxem.inputs.parsing import parse_data
from jaxem.inputs.transfers import upload
from jaxem.inputs.validation import find_issues
from tests.cases import CASES, FAITHFUL_DATA
from tests.devices import record_transfers, requires_gpu, use_cpu, use_gpu
from tests.helpers import TWO_COMPONENT_GMM, assert_params, assert_same_fit, make_em_options

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")]

RESAMPLES = FAITHFUL_DATA[np.random.default_rng(0).integers(272, size=(301, 101))]
START = {
    "weights": [0.5, 0.5],
    "means": [[2.0, 55.0], [4.0, 80.0]],
    "covariances": [np.diag([1.0, 40.0])] * 2,
}


def run_on_both(function):
    """Return the results of `function` on the GPU, where no transfer is implicit, and on a CPU."""
    with use_cpu():
        expected = function()
    with use_gpu(), record_transfers():
        return function(), expected


def to_device(tree):
    with jax.enable_x64(True):
        return upload(tree, jax.devices()[0])


def count_bytes(events, direction):
    return sum(size for name, size in events if name == direction)


def test_default_batch_matches_cpu_including_failed_datasets(monkeypatch):
    monkeypatch.setattr(search, "_WAVE_SIZES", (8,))  # the interpreted kernels are slow
    values = RESAMPLES.copy()
    values[3, 5, 1], values[4], values[5, 2:] = np.inf, 1, values[5, 2]
    with patch.object(rounds, "round_kernel", wraps=rounds.round_kernel) as plain_round:
        with use_gpu(), record_transfers():
            fits = jaxem.fit_batch(TWO_COMPONENT_GMM, values)
        plain_round.assert_not_called()
    with use_cpu():
        expected = jaxem.fit_batch(TWO_COMPONENT_GMM, values)
    assert_array_equal(fits.message, expected.message)
    assert fits.converged.sum() == 298 and "row 5, column 1" in fits.message[3]
    assert_same_fit(fits[fits.converged], expected[fits.converged], 1e-6)


@pytest.mark.slow
def test_ragged_float32_batch_with_missing_values_matches_cpu():
    rng = np.random.default_rng(0)
    datasets = [np.where(rng.random(x.shape) < 0.05, np.nan, x) for x in RESAMPLES[:9]]
    datasets = [jaxem.Data(x[i:], rng.random(101 - i)) for i, x in enumerate(datasets)]
    fits, expected = run_on_both(
        lambda: jaxem.fit_batch(TWO_COMPONENT_GMM, datasets, init=START, dtype="float32")
    )
    assert fits.converged.all()
    assert_allclose(fits.log_likelihood, expected.log_likelihood, 0, 2e-5)


@pytest.mark.slow
def test_long_dataset_with_prior_and_history_matches_cpu():
    values = FAITHFUL_DATA[np.random.default_rng(0).integers(272, size=70_001)]
    options = {"prior": "weak", "history": True, "restarts": 2, **make_em_options(3)}
    fit, expected = run_on_both(lambda: jaxem.fit(TWO_COMPONENT_GMM, values, **options))
    assert_same_fit(fit, expected)
    assert_params(fit.history.params, expected.history.params, 1e-8)


@pytest.mark.slow
def test_sequences_on_device_match_cpu():
    model, data = CASES["hidden markov"]
    data = replace(data, groups=7 * (19 - data.groups))

    def fit_and_decode(data):
        fit = jaxem.fit(model, data, restarts=1, **make_em_options(5))
        return fit, jaxem.predict(fit, data)

    with use_cpu():
        expected, expected_path = fit_and_decode(data)
    resident = to_device(data)
    with (
        patch.object(row_kernels, "fused_kernel", wraps=row_kernels.fused_kernel) as viterbi,
        use_gpu(),
        record_transfers() as events,
    ):
        fit, path = fit_and_decode(resident)
    viterbi.assert_called_once()
    assert_same_fit(fit, expected)
    assert_array_equal(path, expected_path)
    assert count_bytes(events, "download") < 1.5 * path.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("parametric", [False, True])
def test_bootstrap_matches_cpu(parametric):
    with use_cpu():
        fit = jaxem.fit(jaxem.Gaussian(), FAITHFUL_DATA)
    result, expected = run_on_both(
        lambda: jaxem.bootstrap(fit, FAITHFUL_DATA, 20, parametric=parametric)
    )
    assert_params(result.standard_errors, expected.standard_errors, 1e-7)


def test_data_on_device_never_visit_the_host():
    values = np.tile(RESAMPLES[:4].astype(np.float32), (1, 20, 1))
    resident = to_device(values)

    def analyze(data):
        fits = jaxem.fit_batch(jaxem.Gaussian("diag"), data)
        return fits, jaxem.standard_errors(fits, data)

    with use_gpu(), record_transfers() as events:
        fits, errors = analyze(resident)
    assert sum(size for _, size in events) < values[0].nbytes
    assert_allclose(fits.params.mean, values.mean(1, dtype=float), 1e-12)
    assert_allclose(errors.mean, values.std(1, dtype=float) / np.sqrt(2020), 1e-9)


@requires_gpu
@pytest.mark.parametrize("column_step", [1, 2])
def test_dlpack_input_never_visits_the_host(column_step):
    torch = pytest.importorskip("torch")
    values = np.tile(RESAMPLES[:4], (1, 20, 2))[..., ::column_step]
    tensor = torch.tensor(np.tile(RESAMPLES[:4], (1, 20, 2)), device="cuda")[..., ::column_step]
    with record_transfers() as events:
        fits = jaxem.fit_batch(jaxem.Gaussian("diag"), tensor)
    assert sum(size for _, size in events) < values[0].nbytes
    assert_allclose(fits.params.mean, values.mean(1), 1e-12)


def test_round_transfers_the_same_bytes_for_any_number_of_datasets(monkeypatch):
    """Two fits that differ only in their number of rounds isolate the bytes of those rounds."""
    monkeypatch.setattr(data_sources, "_MAX_ITERATIONS", 2)
    model, bytes_per_round = jaxem.Coin(), []
    for dataset_count in (1_000, 10_000):
        values = np.random.default_rng(0).choice([0, 1, np.nan], (dataset_count, 64, 1))
        totals = []
        for step_count in (1, 7):
            with (
                patch.object(rounds, "fused_round_kernel", wraps=rounds.fused_round_kernel) as spy,
                use_gpu(),
            ):
                jaxem.fit_batch(model, values, **make_em_options(0))  # verifies the kernel
                spy.reset_mock()
                with record_transfers() as events:
                    jaxem.fit_batch(model, values, **make_em_options(step_count))
            totals.append((sum(size for _, size in events), spy.call_count))
        assert values.nbytes < count_bytes(events, "upload") < 1.25 * values.nbytes
        extra_bytes, extra_rounds = np.subtract(*totals[::-1])
        assert extra_rounds >= 2
        bytes_per_round.append(extra_bytes / extra_rounds)
    assert bytes_per_round[0] == bytes_per_round[1] < 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["linear mixed model", "gaussian with noise", "regression", "categorical", "hurdle"]
)
def test_device_finds_the_issues_that_the_host_finds(name):
    model, data = CASES[name]
    batch = parse_data(model, data, False)
    tile = batch.read_tile(np.zeros(7, int), 416)
    tile.values[1, 9, -1], tile.weights[2, 7], tile.weights[3] = -np.inf, -1, 0
    tile.values[4, :, 0], tile.values[5, 11], tile.weights[6, 30] = np.nan, -0.5, 2
    expected = find_issues(model, tile)
    assert expected[0] is None and all(expected[1:5])
    with use_gpu(), jax.enable_x64(True), record_transfers() as events:
        assert_array_equal(find_issues(model, to_device(tile)), expected)
    assert count_bytes(events, "download") < 200


@pytest.mark.parametrize(
    "make_rule",
    [
        lambda model, x: (np.isin(x, model.invalid), "a toss cannot be 0.5"),
        lambda model, x: (x == x[x > 0].min(), "a toss cannot be 0.5"),
        lambda model, x: (x == 0.5, f"a toss cannot be {model.invalid}"),
        lambda model, x: (x == 0.5, f"a toss cannot be {model.invalid:g}"),
    ],
)
def test_custom_check_that_needs_numpy_works_on_a_device(make_rule):
    class CheckedCoin(jaxem.Coin):
        invalid: jax.Array

        def check(self, data):
            return [make_rule(self, data.values)] if data.values.size else []

    with use_gpu(), pytest.raises(ValueError, match=r"row 1, column 0: a toss cannot be 0\.5"):
        jaxem.fit(CheckedCoin(invalid=jnp.array(0.5)), np.array([1, 0.5, 0]))


def test_dlpack_input_keeps_its_precision_in_chunks():
    class GpuArray:
        shape, __dlpack_device__ = (3,), lambda self: (2, 0)

    values = 1e9 + np.array([-1.0, 0.25, 2])
    fit = jaxem.evaluate(jaxem.Gaussian("diag"), {"mean": [1e9], "covariance": [1]}, values)
    from_dlpack = jax.dlpack.from_dlpack
    with use_gpu(), patch("jax.dlpack.from_dlpack", lambda _: from_dlpack(values)):
        ((_, log_densities),) = jaxem.in_chunks(jaxem.log_density, fit, GpuArray())
    assert_allclose(log_densities, -((values - 1e9) ** 2 + np.log(2 * np.pi)) / 2, 1e-9)


def test_kernel_is_verified_after_leading_zero_weights_and_a_memory_error():
    class UnverifiedCoin(jaxem.Coin):
        pass

    data = jaxem.Data(np.r_[np.zeros(300), 1, 1, 1, 0], np.arange(304) >= 300)
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    with use_gpu():
        with patch.object(kernel, "run_kernel", side_effect=error), pytest.raises(MemoryError):
            jaxem.fit(UnverifiedCoin(), data)
        with patch.object(rounds, "round_kernel", side_effect=AssertionError("not fused")):
            assert_allclose(jaxem.fit(UnverifiedCoin(), data).params.p, 0.75, 1e-9)


def test_model_that_cannot_be_traced_on_one_row_runs_without_a_warning():
    class SqueezingCoin(jaxem.Coin):
        def e_step(self, params, data):
            return super().e_step(params, replace(data, values=data.values.squeeze()[:, None]))

    with use_gpu(), warnings.catch_warnings(action="error"):
        assert_allclose(jaxem.fit(SqueezingCoin(), np.array([1, 1, 1, 0])).params.p, 0.75, 1e-9)


def fail_to_launch(*arguments):
    raise NotImplementedError("no lowering")


def scale_sums(run_kernel):
    def run_incorrectly(*arguments):
        sums, stores = run_kernel(*arguments)
        return sums.at[0].multiply(1.001), stores

    return run_incorrectly


@pytest.mark.parametrize(
    "replacement, message",
    [(fail_to_launch, "failed to compile.*no lowering"), (scale_sums(kernel.run_kernel), "disagr")],
)
def test_faulty_kernel_gives_one_warning_and_the_plain_results(replacement, message):
    class UnverifiedCoin(jaxem.Coin):
        pass

    values = np.array([1, 1, 1, 0, np.nan])
    with use_gpu(), patch.object(kernel, "run_kernel", replacement):
        with warnings.catch_warnings(action="error"):
            fits = [jaxem.fit(UnverifiedCoin(), values, kernel="xla", tol=1e-12)]
        with pytest.warns(jaxem.KernelWarning, match=message) as record:
            fits += [jaxem.fit(UnverifiedCoin(), values, tol=1e-12) for _ in range(2)]
    assert len(record) == 1
    assert_allclose([fit.params.p for fit in fits], 0.75, 1e-6)


def test_custom_stopping_rule_can_differentiate_the_objective_on_a_device():
    class Score(jaxem.StoppingRule):
        def distance(self, state, step, gain, problem):
            return jnp.linalg.norm(jax.grad(problem.objective)(step.current.point)), state

    with use_gpu():
        fit = jaxem.fit(jaxem.Coin(), np.array([1, 1, 1, 0, np.nan]), stop=Score(), tol=1e-9)
    assert_allclose(fit.params.p, 0.75, 1e-9)


def test_unknown_kernel_is_rejected():
    with pytest.raises(ValueError, match='kernel must be "auto" or "xla", not \'triton\''):
        jaxem.fit(jaxem.Coin(), np.ones(3), kernel="triton")
