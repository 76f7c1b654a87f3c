"""The EM algorithm in JAX: thousands of fits in one call, each with its rate of convergence."""

from jaxem import capabilities, core, datasets, priors
from jaxem.analysis.bootstrap import Bootstrap, bootstrap
from jaxem.analysis.convergence import convergence
from jaxem.analysis.evaluation import H, Q, evaluate, log_likelihood
from jaxem.analysis.forecast import forecast
from jaxem.analysis.history import ObservedRate, gains, observed_rate
from jaxem.analysis.imputation import impute
from jaxem.analysis.label_matching import match_components
from jaxem.analysis.likelihood_ratio import RatioTest, likelihood_ratio_test
from jaxem.analysis.model_checks import ModelCheck, check_model
from jaxem.analysis.prediction import in_chunks, log_density, posterior, predict
from jaxem.analysis.refit import refit
from jaxem.analysis.report import Report
from jaxem.analysis.sampling import sample
from jaxem.analysis.selection import Selection, select, select_batch
from jaxem.analysis.standard_errors import (
    ParameterCovariance,
    parameter_covariance,
    standard_errors,
)
from jaxem.core.accelerators import Accelerator, Anderson, QuasiNewton, Squarem
from jaxem.core.data import Data
from jaxem.core.domains import (
    Covariance,
    NonNegative,
    Positive,
    Probability,
    Real,
    Simplex,
    VarianceComponent,
)
from jaxem.core.functions import Gains
from jaxem.core.history import History
from jaxem.core.kernel_config import KernelConfig
from jaxem.core.model import Model
from jaxem.core.params import Params
from jaxem.core.prior import PseudoObservations
from jaxem.core.problem import Problem
from jaxem.core.status import Status
from jaxem.core.step import Evaluation, Step
from jaxem.core.stopping import StoppingRule
from jaxem.core.units import Units
from jaxem.core.validation_issue import ValidationIssue
from jaxem.families.binomial import Binomial
from jaxem.families.capabilities import Imputed
from jaxem.families.categorical import Categorical
from jaxem.families.factor_analysis import FactorAnalysis
from jaxem.families.family import Family
from jaxem.families.gamma import Gamma
from jaxem.families.gaussian import Gaussian
from jaxem.families.negative_binomial import NegativeBinomial
from jaxem.families.point_mass import PointMass
from jaxem.families.poisson import Poisson
from jaxem.families.regression import Regression
from jaxem.families.student_t import StudentT
from jaxem.families.uniform import Uniform
from jaxem.fitting.api import fit, fit_batch, fit_groups, fit_stream
from jaxem.models.coin import Coin
from jaxem.models.exponential_family import ExponentialFamily
from jaxem.models.fixed_point import FixedPoint
from jaxem.models.gaussian_mixture import GaussianMixture
from jaxem.models.grouped_multinomial import GroupedMultinomial
from jaxem.models.hidden_markov import HiddenMarkov
from jaxem.models.linear_mixed import LinearMixedModel
from jaxem.models.mixture import Mixture
from jaxem.models.mixture_proportions import MixtureProportions
from jaxem.models.state_space import LinearGaussianSSM
from jaxem.results.convergence_warning import ConvergenceWarning
from jaxem.results.fit_result import Fit, concatenate
from jaxem.runtime.compilation import cache_compilations
from jaxem.runtime.device_profile import get_kernel_config
from jaxem.runtime.fused_programs import KernelWarning
from jaxem.serialization.fit_files import load, save

__all__ = [
    "Accelerator",
    "Anderson",
    "Binomial",
    "Bootstrap",
    "Categorical",
    "Coin",
    "ConvergenceWarning",
    "Covariance",
    "Data",
    "Evaluation",
    "ExponentialFamily",
    "FactorAnalysis",
    "Family",
    "Fit",
    "FixedPoint",
    "Gains",
    "Gamma",
    "Gaussian",
    "GaussianMixture",
    "GroupedMultinomial",
    "H",
    "HiddenMarkov",
    "History",
    "Imputed",
    "KernelConfig",
    "KernelWarning",
    "LinearGaussianSSM",
    "LinearMixedModel",
    "Mixture",
    "MixtureProportions",
    "Model",
    "ModelCheck",
    "NegativeBinomial",
    "NonNegative",
    "ObservedRate",
    "ParameterCovariance",
    "Params",
    "PointMass",
    "Poisson",
    "Positive",
    "Probability",
    "Problem",
    "PseudoObservations",
    "Q",
    "QuasiNewton",
    "RatioTest",
    "Real",
    "Regression",
    "Report",
    "Selection",
    "Simplex",
    "Squarem",
    "Status",
    "Step",
    "StoppingRule",
    "StudentT",
    "Uniform",
    "Units",
    "ValidationIssue",
    "VarianceComponent",
    "bootstrap",
    "cache_compilations",
    "capabilities",
    "check_model",
    "concatenate",
    "convergence",
    "core",
    "datasets",
    "evaluate",
    "fit",
    "fit_batch",
    "fit_groups",
    "fit_stream",
    "forecast",
    "gains",
    "get_kernel_config",
    "impute",
    "in_chunks",
    "likelihood_ratio_test",
    "load",
    "log_density",
    "log_likelihood",
    "match_components",
    "observed_rate",
    "parameter_covariance",
    "posterior",
    "predict",
    "priors",
    "refit",
    "sample",
    "save",
    "select",
    "select_batch",
    "standard_errors",
]
