import datetime
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from jaxem import priors
from jaxem.serialization import fit_files, json_encoding
from tests.cases import CASES, HMM_CASES
from tests.helpers import TWO_COMPONENT_GMM, assert_same_fit
from tests.reference_values import TOSSES

# This file tests backward compatibility. Never regenerate it.
VERSION_1_PATH = Path(__file__).parent / "data" / "version_1.npz"


@pytest.mark.parametrize(
    "name",
    sorted(
        (CASES | HMM_CASES).keys()
        - {"exponential family coin", "gene counting", "censored exponential"}
    ),
)
def test_built_in_model_round_trips_through_json(name):
    model, _ = (CASES | HMM_CASES)[name]
    decoded = json_encoding.decode_value(json.loads(json.dumps(json_encoding.encode_value(model))))
    assert repr(decoded) == repr(model)
    jax.tree.map(assert_array_equal, decoded, model)


def make_grouped_case(faithful):
    days = np.repeat([datetime.date(2020, 1, 1), None], 136)
    frame = pd.DataFrame(
        {"length": faithful[:, 0], "wait": faithful[:, 1], "day": days, "site": 2**60 + 1}
    )
    options = {
        "init": {"weights": [0.35, 0.65], "means": [[2, 55], [4, 80]]},
        "fixed": "weights",
        "history": True,
    }
    prior = {"covariances": priors.InverseWishart(3, [[0.1, 0], [0, 10]])}
    return frame, options | {"prior": prior}


def test_save_and_load_round_trip_batch_and_single_fit(tmp_path, faithful):
    frame, options = make_grouped_case(faithful)
    fits = jaxem.fit_groups(TWO_COMPONENT_GMM, frame, ["site", "day"], **options)
    for saved in (fits, fits[1]):
        jaxem.save(tmp_path / "fits", saved)
        loaded = jaxem.load(tmp_path / "fits")
        assert_same_fit(loaded, saved, 0)
        jax.tree.map(assert_array_equal, loaded.history, saved.history)
        assert (repr(loaded), loaded.layout, loaded.naming) == (
            repr(saved),
            saved.layout,
            saved.naming,
        )
        pd.testing.assert_frame_equal(loaded.to_frame(), saved.to_frame())
        assert_array_equal(jaxem.predict(loaded, frame), jaxem.predict(saved, frame))
        assert len(jaxem.concatenate([loaded, saved])) == 2 * np.size(saved.status)
    assert os.listdir(tmp_path) == ["fits"]


def test_load_reads_format_version_1(faithful):
    fits = jaxem.load(VERSION_1_PATH)
    frame, options = make_grouped_case(faithful)
    expected = jaxem.fit_groups(TWO_COMPONENT_GMM, frame, ["site", "day"], **options)
    assert_same_fit(fits, expected, 1e-3)
    assert_allclose(fits.objective, expected.objective, 0, 2e-5)
    assert fits.to_frame("polars").select("site", "day").rows() == [
        (2**60 + 1, datetime.date(2020, 1, 1)),
        (2**60 + 1, None),
    ]
    assert fits[0].history.objective[-1] == fits.objective[0]
    assert jaxem.convergence(fits, frame).agrees.all()


def test_load_requires_model_argument_for_custom_model(tmp_path):
    model, data = CASES["gene counting"]
    jaxem.save(path := tmp_path / "genes.npz", fit := jaxem.fit(model, data))
    for incorrect_model in (None, TWO_COMPONENT_GMM):
        with pytest.raises(ValueError, match="Pass an instance of that class as model"):
            jaxem.load(path, incorrect_model)
    assert_same_fit(jaxem.load(path, model), fit, 0)


def test_load_rejects_corrupt_unrecognized_and_newer_files(tmp_path, monkeypatch):
    path = tmp_path / "fit.npz"
    valid_bytes = VERSION_1_PATH.read_bytes()
    offset = valid_bytes.index(b"GaussianMixture")
    for content in (
        b"",
        b"text",
        valid_bytes[:-30],
        valid_bytes[:offset] + b"g" + valid_bytes[offset + 1 :],
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            jaxem.load(path)
    for arrays in ({"x": [1]}, {"jaxem": np.array([{}])}):
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match="not from jaxem"):
            jaxem.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(fit_files, "FORMAT_VERSION", 2)
        jaxem.save(path, jaxem.fit(jaxem.Coin(), TOSSES))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        jaxem.load(path)


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    jaxem.save(path := tmp_path / "fit.npz", fit := jaxem.fit(jaxem.Coin(), TOSSES))

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        jaxem.save(path, replace(fit, n_steps=77))
    assert jaxem.load(path).n_steps == fit.n_steps
    assert os.listdir(tmp_path) == ["fit.npz"]


COMPILATION_CACHE_SCRIPT = """
import sys, jax, jaxem
assert not {"sklearn", "matplotlib", "pandas", "dask", "narwhals"} & sys.modules.keys()
jaxem.cache_compilations(sys.argv[1])
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
jaxem.fit(jaxem.GaussianMixture(2), jaxem.datasets.faithful())
print(events.count("cache_hits"), events.count("cache_misses"))
sys.modules["matplotlib"] = None
try:
    import jaxem.plot
except ImportError as error:
    print(error)
"""


def test_compilation_cache_is_reused_across_processes_and_extras_are_optional(tmp_path):
    command = [sys.executable, "-c", COMPILATION_CACHE_SCRIPT, tmp_path]
    first_output, second_output = (
        subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1]) for _ in range(2)
    )
    hits, misses = first_output.split()[:2]
    assert hits == "0" != misses
    assert second_output.split()[:2] == [misses, "0"]
    assert 'pip install ".[plot]"' in second_output
