import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxem
from examples.censored_exponential import AML_DATA, CensoredExponential
from examples.gene_counting import ABO_MODEL, BLOOD_GROUP_COUNTS, MOTH_COUNTS, MOTH_MODEL
from examples.symmetric_mixture import SYMMETRIC, unit_sample
from tests.helpers import make_em_options

pytestmark = pytest.mark.slow

# Equivalent to ABO_MODEL, with latent cells AA, AO, BB, BO, AB and OO.
GROUPED_ABO_MODEL = jaxem.GroupedMultinomial(
    groups=[0, 0, 1, 1, 2, 3],
    coefficients=[1, 2, 1, 2, 2, 1],
    exponents=[[2, 0, 0], [1, 0, 1], [0, 2, 0], [0, 1, 1], [1, 1, 0], [0, 0, 2]],
)


@pytest.mark.parametrize(
    ("name", "expected_output"),
    [
        ("gene_counting", "The rate is 0.119722"),
        ("censored_exponential", "The model passed"),
        ("symmetric_mixture", "singular"),
    ],
)
def test_example_script_prints_expected_output(capsys, name, expected_output):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"), run_name="__main__")
    assert expected_output in capsys.readouterr().out


@pytest.mark.parametrize("model", [ABO_MODEL, GROUPED_ABO_MODEL])
def test_blood_group_fit_matches_reference(model):
    fit = jaxem.fit(model, BLOOD_GROUP_COUNTS)
    report = jaxem.convergence(fit, BLOOD_GROUP_COUNTS)
    assert_allclose([fit.log_likelihood, fit.bic], [-8.3726308536, 29.25676179071], atol=2e-5)
    assert_allclose(report.params.p, [0.2135909390895, 0.05014532886945, 0.736263732041], 1e-9)
    errors = jaxem.standard_errors(fit, BLOOD_GROUP_COUNTS)
    assert_allclose(errors.p, [0.01351735, 0.006844989, 0.01445976], 1e-6)
    assert_allclose(report.eigenvalues, [0.1197223, 0.0242935], atol=1e-7)
    assert_allclose(report.jacobian, [[0.119276873, 0.0268214288], [0.00157747753, 0.0247389468]])
    observed = np.array([[5540.8079, 1211.4348], [1211.4348, 21607.82]])
    complete = np.array([[6293.7378, 1415.2537], [1415.2537, 22194.856]])
    assert_allclose(
        [report.observed_information, report.complete_information], [observed, complete]
    )
    covariance = jaxem.parameter_covariance(fit, BLOOD_GROUP_COUNTS)
    assert list(covariance.names) == report.names == ["p[0]", "p[1]"]
    assert_allclose(covariance.matrix, np.linalg.inv(observed), 1e-6)
    variances = [np.diag(np.linalg.inv(matrix)) for matrix in (complete, observed)]
    assert_allclose(report.missing_by_parameter, 1 - np.divide(*variances), 1e-5)


@pytest.mark.smoke
def test_peppered_moth_fit_matches_reference():
    fit = jaxem.fit(MOTH_MODEL, MOTH_COUNTS)
    report = jaxem.convergence(fit, MOTH_COUNTS)
    assert fit.log_likelihood == pytest.approx(-6.399247176673, abs=1e-5)
    assert_allclose(report.params.p, [0.07083690804738, 0.1887365181088, (341 / 622) ** 0.5], 1e-9)
    assert_allclose(
        jaxem.standard_errors(fit, MOTH_COUNTS).p, [0.007411209, 0.01220519, 0.01347512], 1e-6
    )
    assert_allclose(report.jacobian, [[0.0367189837, 0], [0.028265679, 0.1758729]], atol=1e-7)
    assert report.discrepancy < 1e-10


def test_censored_exponential_with_numerical_m_step_matches_reference():
    fit = jaxem.fit(CensoredExponential(), AML_DATA)
    report = jaxem.convergence(fit, AML_DATA)
    assert fit.log_likelihood == pytest.approx(-83.3179595408, abs=1e-5)
    assert_allclose([report.params.rate, report.rate], [18 / 678, 5 / 23], 1e-9)
    assert_allclose(report.complete_information, [[32631.88888889]], 1e-9)
    assert_allclose(report.missing_information, [[7093.888888889]], 1e-9)
    assert jaxem.standard_errors(fit, AML_DATA).rate == pytest.approx(0.006257582134394, 1e-9)
    assert report.discrepancy < 1e-10
    # jaxem.log_density works although the model does not define log_density.
    rate = fit.params.rate
    assert_allclose(
        jaxem.log_density(fit, AML_DATA)[[0, -1]], [np.log(rate) - 9 * rate, -16 * rate]
    )


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_numerical_m_step_is_scale_equivariant(scale):
    data = jaxem.Data(np.array(AML_DATA.values) * scale, censored=AML_DATA.censored)
    report = jaxem.convergence(jaxem.fit(CensoredExponential(), data), data)
    assert_allclose([report.params.rate * scale, report.rate], [18 / 678, 5 / 23], 1e-9)
    assert (report.verdict, report.agrees) == ("maximum", True)


def test_symmetric_mixture_converges_as_inverse_square_root():
    x = unit_sample()
    fit = jaxem.fit(SYMMETRIC, x, history=True, **make_em_options(4000))
    assert fit.history.params.theta[1] == pytest.approx(np.mean(x * np.tanh(x)), 1e-12)
    # θ ← θ - mean(x⁴) θ³ / 3, so θ² tends to 3 / (2 mean(x⁴) t).
    assert fit.params.theta == pytest.approx((3 / (2 * np.mean(x**4) * 4000)) ** 0.5, 0.01)
    assert jaxem.observed_rate(fit).exponent == pytest.approx(0.5, abs=0.01)
    report = jaxem.convergence(fit, x)
    assert (report.verdict, report.steps_per_digit) == ("singular", np.inf)
    assert report.rate == pytest.approx(1, abs=1e-6)
