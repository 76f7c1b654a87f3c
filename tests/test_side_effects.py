"""Nothing of the caller's is changed, saved fits come back whole, and limits are checked first."""

import datetime
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from threadpoolctl import threadpool_info

import jaxem
from jaxem import Gaussian
from jaxem.inputs import memory
from jaxem.runtime import device_profile
from jaxem.runtime.blas_threads import limit_blas_threads

X = jaxem.datasets.faithful()


@pytest.fixture(scope="module")
def fit():
    return jaxem.fit(Gaussian(), X)


def run_script(script, **environment):
    command = [sys.executable, "-W", "ignore", "-c", f"import jax, jaxem, numpy as np\n{script}"]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=180, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_sparse_buffers_are_unchanged():
    buffers = [1.0, 2, 3, 4, 5], [2, 0, 2, 3, 1], [0, 3, 5]
    matrix = sparse.csr_array(buffers, shape=(2, 6))
    assert_allclose(jaxem.fit_batch(jaxem.Poisson(), matrix).params.rate[:, 0], [1, 1.5])
    np.testing.assert_equal([matrix.data, matrix.indices, matrix.indptr], buffers)


def test_overlapping_blas_limits_restore_thread_counts():
    expected, has_entered, may_exit = threadpool_info(), Event(), Event()

    def hold_limit():
        with limit_blas_threads():
            has_entered.set()
            may_exit.wait()

    with ThreadPoolExecutor(1) as executor:
        with limit_blas_threads():
            executor.submit(hold_limit)
            has_entered.wait()
        may_exit.set()
    assert threadpool_info() == expected


@pytest.mark.slow
def test_start_method_stays_unset_and_forked_child_gets_error():
    output = run_script("""
import multiprocessing
jaxem.fit(jaxem.Gaussian(), np.arange(9.0), progress=True)
assert multiprocessing.get_start_method(allow_none=True) is None
with multiprocessing.get_context("fork").Pool(1) as pool:
    try:
        pool.apply_async(jaxem.fit, (jaxem.Gaussian(), np.arange(9.0))).get(60)
    except RuntimeError as error:
        print(error)
""")
    assert "spawn" in output


@pytest.mark.slow
def test_fit_runs_under_mesh_and_on_array_of_devices():
    script = """
x, mesh = jaxem.datasets.faithful(), jax.make_mesh((2,), ("rows",))
with jax.set_mesh(mesh):
    for devices in (None, mesh.devices):
        fit = jaxem.fit(jaxem.Gaussian(), x, devices=devices)
        np.testing.assert_allclose(fit.params.mean, x.mean(0))
    assert jaxem.fit_batch(jaxem.Gaussian(), [x, x], devices=mesh.devices).converged.all()
    assert np.isfinite(jaxem.standard_errors(fit, x).mean).all()
    assert not jax.sharding.get_abstract_mesh().empty
"""
    assert run_script(script, JAX_NUM_CPU_DEVICES="2") == ""


def test_save_keeps_permissions_and_links_and_expands_home(fit, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    target, link = tmp_path / "fit.npz", tmp_path / "link.npz"
    target.touch(0o600)
    link.symlink_to(target)
    jaxem.save("~/link.npz", fit)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert len(jaxem.concatenate([jaxem.load("~/fit.npz"), fit])) == 2
    jaxem.fit(Gaussian(), X, checkpoint="~/progress")
    assert (tmp_path / "progress").is_dir()


def test_cache_url_stays_url(monkeypatch):
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    jaxem.cache_compilations("gs://bucket/cache")
    assert settings["jax_compilation_cache_dir"] == "gs://bucket/cache"


NANOSECONDS = np.array([10**18, 10**18 + 1])
KEYS = {
    "nanoseconds": pd.to_datetime(NANOSECONDS),
    "time zone": pd.to_datetime(NANOSECONDS * [1, 2] - [0, 1]).tz_localize("Europe/Oslo"),
    "durations": pd.to_timedelta(NANOSECONDS),
    "tuples": [(0, "a"), (1, (None, 2.5))],
    "periods": pd.period_range("2020", periods=2, freq="M"),
    "intervals": pd.qcut([0, 1], 2),
    "intervals of time": pd.interval_range(pd.Timestamp("2020"), periods=2),
    "sets": [frozenset("a"), frozenset("ab")],
    "uuid": [uuid.UUID(int=0), uuid.UUID(int=1)],
    "dates": [datetime.date(2020, 1, 1), None],
    "polars nanoseconds": pl.Series(NANOSECONDS.astype("M8[ns]")),
    "polars lists": pl.Series([[1], [1, 2]]),
}


@pytest.mark.parametrize("name", KEYS)
def test_group_keys_survive_saving(name, tmp_path):
    if name.startswith("polars"):
        frame = pl.DataFrame({"x": X[:, 0], "key": KEYS[name].gather(np.arange(272) // 136)})
    else:
        frame = pd.DataFrame({"x": X[:, 0], "key": pd.Series(KEYS[name]).repeat(136).array})
    fits = jaxem.fit_groups(Gaussian(), frame, "key")
    assert_allclose(fits.params.mean[:, 0], X[:, 0].reshape(2, 136).mean(1))
    for original in (fits, fits[1]):
        jaxem.save(tmp_path / "fits", original)
        loaded = jaxem.load(tmp_path / "fits")
        assert_array_equal(jaxem.log_density(loaded, frame), jaxem.log_density(original, frame))
        assert loaded.to_frame().equals(original.to_frame())
    assert np.isfinite(jaxem.log_density(loaded, frame)).sum() == 136


def test_column_names_of_any_type_survive_saving(tmp_path):
    frame = pd.DataFrame({0: X[:, 0], ("a", 1): X[:, 1], 1: np.arange(272) // 136})
    fits = jaxem.fit_groups(Gaussian(), frame, np.int64(1), [np.int64(0), ("a", 1)])
    jaxem.save(tmp_path / "fits", fits)
    actual = jaxem.log_density(jaxem.load(tmp_path / "fits"), frame)
    assert_allclose(actual.sum(), fits.log_likelihood.sum())


def test_checkpoint_notices_changed_model_code(tmp_path):
    def make_model(offset):
        class Shifted(jaxem.Poisson):
            def infer(self, params, data):
                log_densities, latent = super().infer(params, data)
                return log_densities + offset, latent

        return Shifted()

    batch = np.arange(12.0).reshape(2, 6, 1)
    for _ in range(2):
        jaxem.fit_batch(make_model(0), batch, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="model code"):
        jaxem.fit_batch(make_model(1e-6), batch, checkpoint=tmp_path)


LARGE_REQUESTS = {
    "sample": lambda fit: jaxem.sample(fit.model, fit.params, 2 * 10**9),
    "bootstrap": lambda fit: jaxem.bootstrap(fit, X, 10**9),
    "impute": lambda fit: jaxem.impute(fit, X, 10**7),
    "ratio test": lambda fit: jaxem.likelihood_ratio_test(Gaussian("diag"), fit.model, X, 10**9),
    "restarts": lambda fit: jaxem.fit(jaxem.GaussianMixture(2), X, restarts=10**9),
    "levels": lambda fit: jaxem.fit(jaxem.Categorical(10**6), np.arange(10**4)),
    "states": lambda fit: jaxem.fit(jaxem.HiddenMarkov(Gaussian(), 10**5), X),
    "latent dimensions": lambda fit: jaxem.fit(jaxem.LinearGaussianSSM(10**5), X),
    "columns": lambda fit: jaxem.fit(Gaussian(), np.zeros((2, 10**5))),
}


@pytest.mark.parametrize("name", LARGE_REQUESTS)
def test_request_beyond_memory_is_refused(fit, name, monkeypatch):
    monkeypatch.setattr(memory, "_read_machine_limit", lambda: 2**33)
    with pytest.raises(ValueError, match=r"would need about .* GiB"):
        LARGE_REQUESTS[name](fit)


def test_memory_limits_of_cgroup_ancestors_are_read(tmp_path, monkeypatch):
    files = {"list": "0::/a/b", "a/memory.max": "1000\n", "a/b/memory.max": "max\n"}
    files["memory/memory.limit_in_bytes"] = "2000\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_LIST", tmp_path / "list")
    assert set(memory._iterate_cgroup_limits()) == {1000, 2000}


def test_thread_count_can_be_set(monkeypatch):
    monkeypatch.setenv("JAXEM_NUM_THREADS", "7")
    assert device_profile.count_workers() == 7
    monkeypatch.setenv("JAXEM_NUM_THREADS", "0")
    with pytest.raises(ValueError, match="JAXEM_NUM_THREADS"):
        device_profile.count_workers()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_device_without_float64_is_rejected(monkeypatch, dtype):
    monkeypatch.setattr(device_profile, "upload", lambda value, _: value.astype(dtype))
    device = SimpleNamespace(platform="other", memory_stats=dict)
    if dtype == np.float64:
        assert device_profile._query_device.__wrapped__(device) is None
    else:
        with pytest.raises(RuntimeError, match=r"no float64.*JAX_PLATFORMS"):
            device_profile._query_device.__wrapped__(device)
