"""CONVERGED means close to a maximum: from any start, at any boundary, and with any accelerator."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxem
from benchmarks.convergence_cases import CASES as CONVERGENCE_CASES
from jaxem import Status
from tests.conftest import DEFAULT_ENVIRONMENT
from tests.helpers import TWO_COMPONENT_GMM
from tests.reference_values import LINKAGE_COUNTS, LINKAGE_MODEL, TOSSES

TOL = 1e-5
OVERDISPERSED_COUNTS = np.random.default_rng(1).negative_binomial(2, 2 / 7, 200)
POISSON_LIMIT = {"rate": [5.0], "size": [1e12]}


def maximize_negative_binomial(counts):
    def compute_loss(log_size):
        size = np.exp(log_size)
        return -stats.nbinom.logpmf(counts, size, size / (size + counts.mean())).sum()

    return -optimize.minimize_scalar(compute_loss, (0, 1), tol=1e-12).fun


@pytest.mark.parametrize(
    "fit_function",
    [
        jaxem.fit,
        pytest.param(jaxem.fit_stream, marks=pytest.mark.slow),
        pytest.param(
            lambda model, data, init, **options: jaxem.core.run(model, init, data, **options),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["fit", "fit_stream", "core.run"],
)
def test_start_at_cap_reaches_interior_maximum(fit_function, x64):
    options = {"init": POISSON_LIMIT, "history": True, "max_steps": 50}
    fit = fit_function(jaxem.NegativeBinomial(), OVERDISPERSED_COUNTS, **options)
    assert fit.converged
    expected = maximize_negative_binomial(OVERDISPERSED_COUNTS)
    assert fit.log_likelihood == pytest.approx(expected, abs=TOL)
    path = np.asarray(fit.history.log_likelihood)[: int(fit.n_steps) + 1]
    assert (np.diff(path) > -1e-9).all()
    assert path[-1] == pytest.approx(float(fit.log_likelihood), abs=1e-9)


@pytest.mark.parametrize("accelerator", [None, "squarem"])
def test_start_at_cap_is_not_converged_without_newton_steps(accelerator):
    options = {"init": POISSON_LIMIT, "history": True, "max_steps": 50, "accelerator": accelerator}
    with pytest.warns(jaxem.ConvergenceWarning, match="MAX_STEPS"):
        fit = jaxem.fit(jaxem.NegativeBinomial(), OVERDISPERSED_COUNTS, **options)
    assert fit.log_likelihood < maximize_negative_binomial(OVERDISPERSED_COUNTS) - TOL


@pytest.mark.slow
def test_fully_optimized_programs_reach_maximum():
    code = (
        "import sys, numpy as np, jaxem;"
        "counts = np.tile(np.array(sys.argv[1:], float)[:, None], (128, 1, 1));"
        f"fits = jaxem.fit_batch(jaxem.NegativeBinomial(), counts, init={POISSON_LIMIT});"
        "print(fits.log_likelihood.min())"
    )
    command = [sys.executable, "-c", code, *map(str, OVERDISPERSED_COUNTS)]
    output = subprocess.check_output(command, env=DEFAULT_ENVIRONMENT)
    assert float(output) == pytest.approx(maximize_negative_binomial(OVERDISPERSED_COUNTS), abs=TOL)


def test_verification_leaves_plain_em_unchanged():
    fit = jaxem.fit(jaxem.Coin(), TOSSES, init={"p": 0.5}, accelerator=None, history=True)
    assert fit.converged
    assert fit.n_likelihood_evaluations == fit.n_steps + 1
    assert_allclose(fit.history.params.p, 5 / 7 - 3 / 14 * 0.3 ** np.arange(fit.n_steps + 1))


def make_exact_sample(correlations, row_count):
    z = np.random.default_rng(0).normal(size=(row_count, len(correlations)))
    z = (z - z.mean(0)) @ np.linalg.inv(np.linalg.cholesky(np.cov(z.T, bias=True))).T
    return z @ np.linalg.cholesky(correlations).T


@pytest.mark.parametrize(
    ("column_count", "row_count"), [(3, 200), pytest.param(24, 2000, marks=pytest.mark.slow)]
)
def test_heywood_case_converges_to_boundary(column_count, row_count):
    # The other columns correlate less than one factor allows, so that factor is column 0.
    correlations = np.full((column_count, column_count), 0.5)
    correlations[0] = correlations[:, 0] = 0.8 if column_count == 3 else 0.715
    np.fill_diagonal(correlations, 1)
    fit = jaxem.fit(jaxem.FactorAnalysis(1), make_exact_sample(correlations, row_count))
    log_determinant = (column_count - 1) * np.log(1 - correlations[0, 1] ** 2)
    expected = -row_count / 2 * (column_count * (np.log(2 * np.pi) + 1) + log_determinant)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(expected, abs=TOL)
    # With 72 parameters, each Hessian-vector product is a further evaluation.
    assert (fit.n_likelihood_evaluations if column_count == 3 else fit.n_steps) < 100


@pytest.mark.parametrize("accelerator", ["auto", "squarem"])
def test_accelerated_fit_leaves_identical_components(faithful, accelerator):
    start = {
        "weights": [0.3, 0.7],
        "means": [faithful.mean(0)] * 2,
        "covariances": [np.cov(faithful.T, bias=True)] * 2,
    }
    fit = jaxem.fit(TWO_COMPONENT_GMM, faithful, init=start, accelerator=accelerator)
    single_component = stats.multivariate_normal(start["means"][0], start["covariances"][0])
    assert fit.log_likelihood > single_component.logpdf(faithful).sum() + 1
    assert jaxem.convergence(fit, faithful).verdict == "maximum"


@pytest.mark.parametrize("start", [[0, 1], [1e-300, 1], [1, 0]])
def test_probability_leaves_boundary(start):
    fit = jaxem.fit(LINKAGE_MODEL, LINKAGE_COUNTS, init={"p": start})
    assert fit.converged
    assert fit.params.p[0] == pytest.approx((15 + np.sqrt(53809)) / 394, abs=1e-4)


@pytest.mark.slow
def test_stream_leaves_start_of_zero_density():
    fit = jaxem.fit_stream(jaxem.Poisson(), OVERDISPERSED_COUNTS, init={"rate": [0.0]})
    assert fit.converged
    assert fit.params.rate[0] == pytest.approx(OVERDISPERSED_COUNTS.mean())


def test_mixture_proportions_converge_with_weight_that_stays_zero():
    likelihoods = np.repeat(np.eye(3) + 0.1, [10, 30, 60], axis=0)
    fit = jaxem.fit(jaxem.MixtureProportions(), likelihoods, init={"weights": [0.5, 0.5, 0]})
    assert fit.converged
    assert fit.params.weights[2] == 0
    assert fit.params.weights[0] == pytest.approx(0.2, abs=1e-3)  # 10 / (w + 0.1) = 30 / (1.1 - w)


class IteratedCoin(jaxem.Coin):
    def log_density(self, params, data):
        # A `while_loop` has no reverse-mode derivative.
        p = jax.lax.while_loop(lambda p: p < 0, abs, params.p)
        return super().log_density(self.Params(p), data)


def test_model_without_gradient_converges_by_estimate_of_em():
    with pytest.warns(UserWarning, match="Convergence is not verified"):
        fit = jaxem.fit(IteratedCoin(), TOSSES, init={"p": 0.5})
    assert fit.converged
    assert fit.params.p == pytest.approx(5 / 7, abs=1e-3)


def test_fixed_point_with_constant_objective_iterates_to_solution():
    model = jaxem.FixedPoint(lambda x, _: jnp.cos(x), lambda x, _: 0 * x, start=0.0)
    fit = jaxem.fit(model, None)
    assert fit.converged
    assert fit.params.x == pytest.approx(0.7390851332, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "init", "maximizer"),
    [
        (103, {"x": [0.242184, 1.243173, 1.243197]}, [-3.940241, -0.795939, 0.87992]),
        (323, None, [-3.646086, -18.726049, 0.847006]),
    ],
    ids=["saddle point with a flat logit", "slow direction that fast ones conceal"],
)
def test_fixed_point_mixture_does_not_stop_short(x64, index, init, maximizer):
    """`maximizer` is from a quasi-Newton method."""
    case = CONVERGENCE_CASES["fixed_point"]
    counts = case.generate_dataset(np.random.default_rng([2, index]), "overspecified").values
    expected = case.model.objective(np.array(maximizer), counts.astype(float))
    assert jaxem.fit(case.model, counts, init=init).log_likelihood > expected - TOL


def test_fixed_point_converges_at_constraint_that_its_map_imposes():
    model = jaxem.FixedPoint(lambda x, _: jnp.minimum(x + 1, 2), lambda x, _: x, start=0.0)
    fit = jaxem.fit(model, None, accelerator=None)
    assert (fit.status, fit.params.x) == (Status.CONVERGED, 2)


def test_fixed_point_converges_at_bound_beyond_which_objective_is_nan():
    model = jaxem.FixedPoint(lambda x, _: 0.99 * x, lambda x, _: -(jnp.sqrt(x) ** 2), start=1.0)
    fit = jaxem.fit(model, None, accelerator=None)
    assert fit.converged
    assert fit.log_likelihood > -TOL


class SlowAsymptote(jaxem.Model):
    """The objective -(1 + x²)^-0.05 is within 1e-5 of its supremum only beyond x = 1e50."""

    class Params(jaxem.Params):
        x: jaxem.Real

    unit = "dataset"

    def init(self, key, data):
        return self.Params(jnp.ones(()))

    def e_step(self, params, data):
        objective, slope = jax.value_and_grad(lambda x: -((1 + x**2) ** -0.05))(params.x)
        return slope, objective

    def q(self, params, slope, previous):
        return slope * (params.x - previous.x) - (params.x - previous.x) ** 2 / 2

    def m_step(self, slope, previous):
        return self.Params(previous.x + slope)


def test_supremum_at_infinite_parameters_has_its_own_message():
    with pytest.warns(jaxem.ConvergenceWarning, match="MAX_STEPS.*tend to infinite values"):
        fit = jaxem.fit(SlowAsymptote(), [0.0])
    assert fit.status == Status.MAX_STEPS
    assert fit.params.x > 1e6
