import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxem
from jaxem import Data, Mixture, Poisson, Status
from jaxem.fitting import rounds, search, tasks
from jaxem.runtime import device_profile
from tests.cases import CASES
from tests.devices import use_gpu
from tests.helpers import TWO_COMPONENT_GMM, assert_params, assert_same_fit, make_em_options
from tests.worker import LARGE_BATCH, RAGGED_BATCH, X

pytestmark = pytest.mark.slow


@contextmanager
def run_workers(*commands):
    with ExitStack() as stack:
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes = []
        for command in commands:
            command_line = [sys.executable, "-m", "tests.worker", *map(str, command)]
            processes.append(
                stack.enter_context(
                    subprocess.Popen(command_line, cwd=Path(__file__).parents[1], **options)
                )
            )
            stack.callback(processes[-1].kill)
        yield [(process.communicate(timeout=600)[0], process.returncode) for process in processes]


def run_worker_pair(function_name):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return run_workers([function_name, port, 0], [function_name, port, 1])


def test_four_virtual_devices_match_single_device():
    with run_workers(["check_virtual_devices"]) as [(output, return_code)]:
        assert return_code == 0, output


def test_two_processes_match_single_device():
    with run_worker_pair("check_two_processes") as results:
        assert [return_code for _, return_code in results] == [0, 0], results


def test_fit_raises_collective_error_when_peer_process_exits():
    with run_worker_pair("fit_with_exiting_process") as [survivor, peer]:
        # The peer exits after the first round of each of the four restarts.
        assert (peer[0].count("round after"), peer[1]) == (4, 0), peer
        assert (survivor[0].count("round after"), survivor[1]) == (5, 0), survivor
        assert "fit raised the collective's error" in survivor[0]


def test_dask_cluster_matches_single_device(rng):
    import dask.array
    from dask.distributed import Client

    datasets = LARGE_BATCH[:11].copy()
    weights = rng.integers(1, 4, (1, 200))
    datasets[9, 5] = np.inf
    options = {"init": {"means": datasets[:, :2]}, **make_em_options(5)}
    with pytest.warns(jaxem.ConvergenceWarning, match="Dataset 9"):
        expected = jaxem.fit_batch(TWO_COMPONENT_GMM, Data(datasets, weights), **options)
    with (
        Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None),
        pytest.warns(jaxem.ConvergenceWarning, match="Dataset 9"),
    ):
        actual = jaxem.fit_batch(
            TWO_COMPONENT_GMM, Data(dask.array.from_array(datasets, (4, 77, 1)), weights), **options
        )
    assert_same_fit(actual, expected)


def test_killed_batch_resumes_from_checkpoint_with_same_results(tmp_path, monkeypatch):
    with run_workers(["fit_until_killed", tmp_path]) as [(output, return_code)]:
        assert return_code == -9, output
    expected = jaxem.fit_batch(TWO_COMPONENT_GMM, LARGE_BATCH)
    make_source = tasks._make_source
    fitted_indices = []
    monkeypatch.setattr(
        tasks,
        "_make_source",
        lambda plan, task: fitted_indices.extend(task.bucket.indices) or make_source(plan, task),
    )
    resumed = jaxem.fit_batch(TWO_COMPONENT_GMM, LARGE_BATCH, checkpoint=tmp_path)
    assert 0 < len(fitted_indices) < len(LARGE_BATCH)
    assert_params(resumed.params, expected.params, 0)
    assert_array_equal(resumed.n_steps, expected.n_steps)

    modified_batch = LARGE_BATCH.copy()
    modified_batch[-1, -1, -1] += 1e-9
    with pytest.raises(ValueError, match="other data"):
        jaxem.fit_batch(TWO_COMPONENT_GMM, modified_batch, checkpoint=tmp_path)
    for options in ({"tol": 1e-3}, {"seed": 1}, {"prior": "weak"}, {"dtype": "float32"}):
        with pytest.raises(ValueError, match="other options"):
            jaxem.fit_batch(TWO_COMPONENT_GMM, LARGE_BATCH, checkpoint=tmp_path, **options)


@pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")
def test_checkpoint_restores_histories_and_validation_errors(tmp_path):
    datasets = [X, X * np.inf]
    original, restored = (
        jaxem.fit_batch(TWO_COMPONENT_GMM, datasets, history=True, checkpoint=tmp_path)
        for _ in range(2)
    )
    jax.tree.map(
        assert_array_equal,
        (restored.history, restored.message),
        (original.history, original.message),
    )


def test_keyboard_interrupt_cancels_pending_calls(monkeypatch):
    advance = rounds.round_kernel
    calls = []

    def interrupt_first_call(round_arguments, *arguments):
        calls.append(round_arguments.max_iterations)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return advance(round_arguments, *arguments)

    monkeypatch.setattr(rounds, "round_kernel", interrupt_first_call)
    with pytest.raises(KeyboardInterrupt):
        jaxem.fit_batch(TWO_COMPONENT_GMM, LARGE_BATCH, **make_em_options(10**6))
    assert len(calls) <= 3 * device_profile.count_cores() + 3
    assert max(calls) < 100


def test_fit_batch_retries_with_smaller_tiles_when_device_is_out_of_memory(monkeypatch):
    datasets = LARGE_BATCH[:300]
    advance = rounds.round_kernel
    tile_sizes = set()
    expected = jaxem.fit_batch(TWO_COMPONENT_GMM, datasets)

    def advance_with_memory_limit(round_arguments, tile, *arguments):
        tile_sizes.add(len(tile.weights))
        if len(tile.weights) > 256:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return advance(round_arguments, tile, *arguments)

    monkeypatch.setattr(rounds, "round_kernel", advance_with_memory_limit)
    with use_gpu():
        fits = jaxem.fit_batch(TWO_COMPONENT_GMM, datasets, kernel="xla")
    assert_allclose(fits.log_likelihood, expected.log_likelihood, 0, 2e-5)
    assert max(tile_sizes) > 256 > min(tile_sizes)


def test_memory_mapped_input_and_in_chunks_match_in_memory_results(tmp_path):
    np.save(tmp_path / "x.npy", LARGE_BATCH[:11])
    memory_map = np.load(tmp_path / "x.npy", mmap_mode="r")
    fits = jaxem.fit_batch(TWO_COMPONENT_GMM, memory_map)
    assert_same_fit(fits, jaxem.fit_batch(TWO_COMPONENT_GMM, LARGE_BATCH[:11]))
    for fit, data, chunk_rows in ((fits, memory_map, 800), (fits[0], memory_map[0], 77)):
        expected = jaxem.log_density(fit, data)
        chunks = list(jaxem.in_chunks(jaxem.log_density, fit, data, chunk_rows))
        assert len(chunks) == 3
        assert_allclose(
            np.concatenate([expected[index] - chunk for index, chunk in chunks]),
            0 * expected,
            atol=1e-12,
        )


@pytest.mark.parametrize("sparse_class", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_fit_batch_treats_sparse_matrix_rows_as_datasets(sparse_class, rng):
    model = Mixture([jaxem.PointMass(0), Poisson()])
    counts = (rng.poisson(3, (5, 90)) * (rng.random((5, 90)) < 0.3)).astype(float)
    exposure = rng.random((1, 90)) + 1
    counts[2, 7] = np.nan
    sparse_data = Data(sparse_class(counts), exposure=exposure)
    dense_data = Data(counts[..., None], exposure=exposure)
    fits = jaxem.fit_batch(model, sparse_data)
    assert_same_fit(fits, jaxem.fit_batch(model, dense_data))
    assert_array_equal(jaxem.predict(fits, sparse_data), jaxem.predict(fits, dense_data))
    with pytest.raises(TypeError, match="toarray"):
        jaxem.fit(model, sparse_class(counts))


@pytest.mark.smoke
def test_multipass_fit_stream_matches_fit():
    x = X.copy()
    buffer = np.empty((100, 2))
    x[200, 1] = np.nan

    def generate_chunks():
        for chunk in np.split(x, [100, 200]):
            buffer[: len(chunk)] = chunk
            yield buffer[: len(chunk)]

    actual = jaxem.fit_stream(TWO_COMPONENT_GMM, generate_chunks, history=True)
    expected = jaxem.fit(TWO_COMPONENT_GMM, x, history=True)
    assert_same_fit(actual, expected, 1e-7)
    assert_allclose(actual.history.q, expected.history.q)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_fit_stream_initializes_from_entire_ordered_stream(dtype):
    x = (
        LARGE_BATCH.reshape(-1, 2)[:300_001] / 20
        + 1e4
        + 5 * (np.arange(300_001) > 290_000)[:, None]
    )
    actual = jaxem.fit_stream(TWO_COMPONENT_GMM, x, dtype=dtype)
    expected = jaxem.fit(TWO_COMPONENT_GMM, x)
    assert_same_fit(actual, expected, 1e-6)


@pytest.mark.parametrize("name", ["linear mixed model", "hidden markov"])
def test_fit_stream_with_grouped_chunks_matches_fit(name):
    model, data = CASES[name]
    chunks = [jax.tree.map(lambda x, j=j: x[data.groups // 7 == j], data) for j in range(3)]
    assert jaxem.fit_stream(model, chunks).log_likelihood == pytest.approx(
        jaxem.fit(model, data).log_likelihood, abs=2e-5
    )


def test_single_pass_online_em_is_within_one_standard_error():
    x = jaxem.datasets.make_batch(1, 500_000, 2, 2, seed=3).values[0]
    online_fit = jaxem.fit_stream(TWO_COMPONENT_GMM, iter(np.array_split(x, 37)), online=True)
    offline_fit = jaxem.fit(TWO_COMPONENT_GMM, x)
    assert (
        offline_fit.log_likelihood - jaxem.log_likelihood(TWO_COMPONENT_GMM, online_fit.params, x)
        < 0.5
    )
    assert online_fit.status == Status.MAX_STEPS
    assert online_fit.n_observations > 490_000
    assert_same_fit(
        jaxem.fit_stream(TWO_COMPONENT_GMM, iter([X]), online=True), jaxem.fit(TWO_COMPONENT_GMM, X)
    )


def test_online_em_accepts_missing_values_and_rejects_zero_probability_chunk(rng):
    x = rng.normal(size=(60_000, 2))
    x[:30_000:2, 1] = np.nan
    fit = jaxem.fit_stream(jaxem.Gaussian(), iter(np.array_split(x, 20)), online=True)
    assert_allclose(fit.params.mean, np.nanmean(x, 0), atol=0.005)
    assert fit.n_observations > 55_000
    with pytest.raises(ValueError, match=r"impossible\. Shuffle"):
        jaxem.fit_stream(Poisson(), iter([np.zeros(40_000), np.ones(9)]), online=True)


def test_fit_stream_does_not_overlap_passes_during_extra_restarts(rng, monkeypatch):
    monkeypatch.setattr(search, "_WAVE_SIZES", (8, 8))
    x = np.r_[rng.normal(size=5), np.zeros(50)]
    active_readers = []

    def generate_chunks():
        active_readers.append(None)
        for chunk in np.array_split(x, 3):
            assert len(active_readers) == 1
            yield chunk
        active_readers.pop()

    with pytest.warns(jaxem.ConvergenceWarning, match="DEGENERATE"):
        jaxem.fit_stream(TWO_COMPONENT_GMM, generate_chunks)


def test_invalid_streams_and_devices_are_rejected():
    iterator = iter([X])
    for source, message in (
        (iterator, "only once"),
        (lambda: iterator, "the same data every time"),
        ([X, X[:, 0]], "same arrays and columns"),
        ([X, X * [1, np.inf]], "row 271, column 1"),
        ([], "no row"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            jaxem.fit_stream(TWO_COMPONENT_GMM, source)
    with pytest.raises(TypeError, match=r"some of jax\.devices"):
        jaxem.fit_batch(TWO_COMPONENT_GMM, RAGGED_BATCH, devices=2)
