"""The names and examples that the manual of release 0.1.0 shows."""

import importlib
import inspect
from operator import attrgetter
from pathlib import Path

import pytest

import jaxem

EXAMPLES = sorted((Path(__file__).parent / "data" / "manual_0_1_0").glob("*.txt"))

NAMES = {
    "jaxem": """
        Accelerator Anderson Binomial Bootstrap Categorical Coin ConvergenceWarning Covariance Data
        Data.from_sequences ExponentialFamily ExponentialFamily.to_expectation
        ExponentialFamily.to_natural FactorAnalysis Family Fit FixedPoint Gains Gamma Gaussian
        GaussianMixture GroupedMultinomial H HiddenMarkov History LinearGaussianSSM
        LinearMixedModel Mixture MixtureProportions Model Model.replace Model.with_prior
        ModelCheck NegativeBinomial NonNegative ObservedRate ParameterCovariance Params PointMass
        Poisson Positive Probability Q QuasiNewton RatioTest Real Regression Report Selection
        Simplex Squarem Status Step StoppingRule StudentT Uniform Units VarianceComponent
        bootstrap cache_compilations check_model concatenate convergence evaluate fit fit_batch
        fit_groups fit_stream forecast gains impute in_chunks likelihood_ratio_test load
        log_density log_likelihood match_components observed_rate parameter_covariance posterior
        predict refit sample save select select_batch standard_errors
    """,
    "jaxem.core": "init e_step m_step em_step log_likelihood Q H gains information jacobian run",
    "jaxem.core.groups": "first_rows last_rows total_by_group of_own_group weights_of_groups",
    "jaxem.core.linalg": "product dot solve invert whitener root_of diagonal is_positive_definite",
    "jaxem.datasets": "faithful make_batch",
    "jaxem.plot": "mixture states gap spectrum bound scores batch",
    "jaxem.priors": "Beta Dirichlet Gamma InverseWishart Conjugate",
    "jaxem.sklearn": "GaussianMixture Imputer",
}

RESULT_ATTRIBUTES = {
    "Fit": """
        model layout params log_likelihood objective status n_steps n_likelihood_evaluations
        n_observations message history accelerator dtype naming keys batched converged
        n_parameters bic aic updated names to_frame tally
    """,
    "Report": """
        rate discrepancy residual agrees moved verdict params names on_boundary eigenvalues
        eigenvectors jacobian_eigenvalues slowest_direction missing_by_parameter jacobian
        missing_fraction complete_information missing_information observed_information
        steps_per_digit
    """,
    "Bootstrap": "params status n_failed standard_errors interval",
    "Gains": "q h total",
    "History": "params log_likelihood q objective",
    "ModelCheck": "checks wrong passed",
    "ObservedRate": "rate exponent",
    "ParameterCovariance": "matrix names",
    "RatioTest": "statistic replicates null alternative n_failed p_value",
    "Selection": "criterion scores index fits best",
}


@pytest.mark.parametrize("module_name", NAMES)
def test_module_has_released_names(module_name):
    module = importlib.import_module(module_name)
    assert all(attrgetter(name)(module) is not None for name in NAMES[module_name].split())


@pytest.mark.parametrize("class_name", RESULT_ATTRIBUTES)
def test_result_has_released_attributes(class_name):
    result_type = getattr(jaxem, class_name)
    attributes = {*dir(result_type), *inspect.get_annotations(result_type)}
    assert set(RESULT_ATTRIBUTES[class_name].split()) <= attributes


@pytest.mark.slow
@pytest.mark.usefixtures("default_promotion")
@pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_released_example_runs_unchanged(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(path.read_text(), path.name, "exec"), {"__name__": "__main__"})
