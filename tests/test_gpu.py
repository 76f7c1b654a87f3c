"""Every model's fit on a real GPU equals its fit on a CPU."""

import pytest
from numpy.testing import assert_allclose

import jaxem
from tests.cases import CASES, HMM_CASES
from tests.devices import requires_gpu, use_cpu
from tests.helpers import assert_same_fit, make_em_options

pytestmark = [pytest.mark.gpu, requires_gpu]


def analyze(model, data):
    fit, float32_fit = (jaxem.fit(model, data, dtype=dtype) for dtype in ("float64", "float32"))
    rate = jaxem.convergence(fit, data).rate if fit.n_parameters else 0
    summary = fit.log_likelihood, float32_fit.log_likelihood, rate
    return jaxem.fit(model, data, **make_em_options(10)), summary


@pytest.mark.parametrize("name", CASES | HMM_CASES)
def test_gpu_fit_matches_cpu_fit(name):
    fit, summary = analyze(*(CASES | HMM_CASES)[name])
    with use_cpu():
        expected, expected_summary = analyze(*(CASES | HMM_CASES)[name])
    assert_same_fit(fit, expected, 1e-7)
    assert_allclose(summary, expected_summary, 0, 2e-5)
