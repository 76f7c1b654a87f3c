import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import jaxem
from examples.gene_counting import ABO_MODEL, BLOOD_GROUP_COUNTS
from jaxem import core
from jaxem.core.spec import resolve_model
from tests.cases import CASES, get_case_marks
from tests.helpers import TWO_COMPONENT_GMM, assert_params, compute_log_likelihood, make_em_options
from tests.reference_values import FAITHFUL_REFERENCE

pytestmark = pytest.mark.slow

MLE_PARAMS = FAITHFUL_REFERENCE["full"]["params"]


def perturb_value(domain, value):
    """Return a perturbed copy of value that is still in domain."""
    return domain.project(np.asarray(value) ** 0.8) if domain.upper == 1 else value * 1.05


@pytest.mark.parametrize(
    ("name", "field"),
    [
        pytest.param(name, field, marks=get_case_marks(name))
        for name, (model, _) in CASES.items()
        for field in model.Params.domains
        if resolve_model(model).fields[field].constant is not True
    ],
)
def test_fit_with_fixed_field_reaches_constrained_maximum(name, field, x64):
    model, data = CASES[name]
    free_fit = jaxem.fit(model, data)
    value = perturb_value(model.Params.domains[field], getattr(free_fit.params, field))
    start = free_fit.params.replace(**{field: value})
    fit = jaxem.fit(model, data, init=start, fixed=[field], tol=1e-12)
    assert fit.converged
    assert_allclose(getattr(fit.params, field), value, 1e-15)
    # Fixing a field may only select a basis that was unidentified, so n_parameters need not drop.
    assert fit.n_parameters < free_fit.n_parameters + free_fit.layout.n_unidentified
    if not fit.n_parameters:
        return

    # The gradient of the log-likelihood is computed independently of the M step.
    score = jax.jit(jax.grad(core.log_likelihood, 1))(model, fit.params, data)
    for other_field, domain in model.Params.domains.items():
        estimate = getattr(fit.params, other_field)
        gradient = np.asarray(getattr(score, other_field))
        if "sum to 1" in domain.requirement:
            gradient = gradient - (gradient * estimate).sum(-1, keepdims=True)
        if "symmetric" in domain.requirement:
            gradient = gradient + gradient.mT
        if other_field != field and resolve_model(model).fields[other_field].constant is not True:
            assert_allclose(gradient * estimate, 0, atol=1e-3, err_msg=other_field)


@pytest.mark.smoke
def test_variance_is_estimated_around_fixed_mean():
    fit = jaxem.fit(jaxem.Gaussian(), [1, 2, 3], init={"mean": [0]}, fixed=["mean"])
    assert_params(fit.params, {"mean": [0], "covariance": [[14 / 3]]}, rtol=1e-12)
    assert fit.n_parameters == 1
    errors = jaxem.standard_errors(fit, [1, 2, 3])
    assert_params(errors, {"mean": [0], "covariance": [[14 / 3 * (2 / 3) ** 0.5]]})


def test_fit_with_fixed_entries_matches_scipy_and_passes_rate_check(faithful):
    start = {name: np.array(value) for name, value in MLE_PARAMS.items()}
    start["means"][0, 1] = 57
    start["covariances"][1, 0, 1] = 0
    start["covariances"][1, 1, 0] = 0
    masks = {"means": start["means"] == 57, "covariances": start["covariances"] == 0}
    fit = jaxem.fit(TWO_COMPONENT_GMM, faithful, init=start, fixed=masks, history=True)

    def compute_loss(v):
        means = [[v[1], 57], v[2:4]]
        covariances = [[v[4:6], v[5:7]], np.diag(v[7:9])]
        return -compute_log_likelihood(
            TWO_COMPONENT_GMM.Params([v[0], 1 - v[0]], np.array(means), covariances), faithful
        )

    initial_point = np.array([0.35, 2, 4.3, 80, 0.07, 0.4, 34, 0.17, 36])
    bounds = np.outer(initial_point, [0.6, 1.6])
    scipy_result = minimize(
        lambda u: compute_loss(u * initial_point),
        initial_point / initial_point,
        bounds=bounds / initial_point[:, None],
        tol=1e-14,
    )
    assert fit.log_likelihood == pytest.approx(-scipy_result.fun, abs=2e-5)
    assert_array_equal(fit.history.params.means[:, 0, 1], 57)
    report = jaxem.convergence(fit, faithful)
    assert fit.n_parameters == len(report.names) == 9
    assert "means[0, 1]" not in report.names
    assert report.discrepancy < 1e-9


def test_fit_supports_partially_fixed_simplex_with_boundary_estimate():
    model = jaxem.GroupedMultinomial([0, 1, 2, 3], np.ones(4), np.eye(4))
    options = {"init": {"p": [0.4, 0.2, 0.2, 0.2]}, "fixed": {"p": [True, False, False, False]}}
    fit = jaxem.fit(model, [5, 30, 0, 10], **options)
    assert_allclose(fit.params.p, [0.4, 0.45, 0, 0.15], atol=1e-12)
    assert fit.n_parameters == 2
    errors = jaxem.standard_errors(fit, [5, 30, 0, 10]).p
    expected_error = 0.6 * (0.75 * 0.25 / 40) ** 0.5
    assert_allclose(errors, [0, expected_error, np.nan, expected_error], 1e-6)
    abo_fit = jaxem.fit(
        ABO_MODEL, BLOOD_GROUP_COUNTS, init={"p": [0.3, 0.1, 0.6]}, fixed={"p": [0, 1, 0]}
    )
    assert abo_fit.params.p.sum() == pytest.approx(1, abs=1e-15)
    assert jaxem.convergence(abo_fit, BLOOD_GROUP_COUNTS).discrepancy < 1e-9


def test_fit_batch_fixes_values_per_dataset_and_initializes_other_fields(faithful):
    weights = np.array([[0.5, 0.5], [0.36, 0.64], [0.64, 0.36]])
    fits = jaxem.fit_batch(
        TWO_COMPONENT_GMM, faithful[None], init={"weights": weights}, fixed="weights", restarts=8
    )
    assert_array_equal(fits.params.weights, weights)
    assert fits.log_likelihood[1] == pytest.approx(fits.log_likelihood[2], abs=1e-5)
    assert fits.log_likelihood[1] == pytest.approx(
        FAITHFUL_REFERENCE["full"]["log_likelihood"], abs=0.02
    )


class NumericalMStepGaussian(jaxem.Gaussian):
    m_step = jaxem.Model.m_step


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_default_m_step_matches_closed_form(faithful, dtype):
    model = jaxem.Mixture(NumericalMStepGaussian(), 2)
    start = model.Params(*FAITHFUL_REFERENCE["full"]["start"].values())
    fit = jaxem.fit(model, faithful, init=start, history=True, dtype=dtype, **make_em_options(10))
    expected = list(FAITHFUL_REFERENCE["full"]["log_likelihood_history"].values())
    assert_allclose(
        fit.history.log_likelihood[[0, 1, 2, 5, 10]],
        expected,
        1e-11 if dtype == "float64" else 1e-5,
    )
    report = jaxem.convergence(fit, faithful)
    assert report.rate == pytest.approx(FAITHFUL_REFERENCE["full"]["rate"], abs=1e-7)
    assert report.discrepancy < 1e-9


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        (["mean"], "fixed has the unknown field 'mean'"),
        (["weights"], "comes from init. Add it"),
        ({"means": [[2.0, 54], [4, 80]]}, "must be a mask.*values come from init"),
        ({"means": [True, False]}, r"must have shape \(2, 2\)"),
        ({"covariances": np.triu(np.ones((2, 2, 2), bool))}, "must be symmetric"),
        (3, "fixed must be a list"),
    ],
)
def test_fit_rejects_invalid_fixed_argument(faithful, compilations, fixed, message):
    start = {name: MLE_PARAMS[name] for name in ("means", "covariances")}
    with pytest.raises((TypeError, ValueError), match=message):
        jaxem.fit(TWO_COMPONENT_GMM, faithful, init=start, fixed=fixed)
    assert compilations == []
