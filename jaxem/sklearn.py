"""Estimators for scikit-learn. docs/coming-from.md lists how they differ from its own."""

import warnings
from dataclasses import replace
from numbers import Real
from typing import ClassVar, Self

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxem.analysis.evaluation import evaluate
from jaxem.analysis.prediction import log_density, posterior, predict
from jaxem.core.capabilities import SupportsPosterior, supports
from jaxem.core.data import Data
from jaxem.core.frames import read_tables
from jaxem.core.loop import DEFAULT_MAX_STEPS, DEFAULT_TOL
from jaxem.core.model import Model, Prior
from jaxem.core.params import Params
from jaxem.core.status import has_usable_estimate
from jaxem.core.types import ArrayInput
from jaxem.extras import require_extra
from jaxem.families.conditioning import Conditional
from jaxem.families.gaussian import Gaussian, Moments
from jaxem.fitting.driver import fit_datasets
from jaxem.fitting.options import FitOptions
from jaxem.models import gaussian_mixture
from jaxem.models.mixture import Mixture
from jaxem.results.fit_result import Fit

with require_extra("sklearn"):
    from sklearn.base import BaseEstimator, DensityMixin, OneToOneFeatureMixin, TransformerMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import Tags, check_random_state
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data

__all__ = ["GaussianMixture", "Imputer"]

RandomStateOption = int | np.random.RandomState | None


def _align_weights(X: ArrayInput, sample_weight: ArrayLike | None) -> np.ndarray | None:
    """Return `sample_weight` in the order of the index of `X`, which validation then discards."""
    if sample_weight is None:
        return None
    tables = read_tables({"values": X, "sample_weight": sample_weight}, "X")
    return np.asarray(tables.get("sample_weight", sample_weight))


class _RidgeGaussian(Gaussian):
    """A Gaussian whose M step adds `ridge` to the variances.

    `ridge` is in the units of the data, which therefore cannot be rescaled. A step can lower the
    likelihood.
    """

    ridge: float = 0.0

    symmetries = frozenset({"shift"})
    is_monotone = False

    def statistics(
        self,
        params: Params,
        data: Data,
        weights: Array,
        latent: Conditional | None,
        precisions: Array | float = 1.0,
    ) -> Moments:
        stats = super().statistics(params, data, weights, latent)
        ridge_scatter = self.structure.from_diagonal(self.ridge * stats.weight + 0 * params.mean)
        return stats._replace(second=stats.second + ridge_scatter)

    def diagnose(self, data: Data) -> None:
        return None  # the ridge keeps the covariance nonsingular for any data


class _Estimator(BaseEstimator):
    """The input validation and the call of the engine that both estimators share."""

    _failure_advice: ClassVar[str] = ""  # replaces `Fit.message` in the error for a failed fit

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _parse_input(
        self, X: ArrayInput, *, reset: bool = False, copy: bool = False, min_rows: int = 1
    ) -> np.ndarray:
        if not reset:
            check_is_fitted(self)
        return validate_data(
            self,
            X,
            reset=reset,
            dtype=[np.float64, np.float32],
            ensure_all_finite="allow-nan",
            ensure_min_samples=min_rows,
            copy=copy,
        )

    def _get_seed(self) -> int:
        if self.random_state is None:
            return 0
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return check_random_state(self.random_state).randint(2**31 - 1)

    def _fit_model(
        self, model: Model, X: np.ndarray, sample_weight: ArrayLike | None, options: FitOptions
    ) -> Fit:
        weights = None
        if sample_weight is not None:
            weights = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
            if not weights.any():
                raise ValueError("Every sample_weight is zero. Give a row a positive weight.")
        options = replace(options, seed=self._get_seed())
        fit = fit_datasets(model, Data(X, weights), options, batched=False)[0]
        if not has_usable_estimate(fit.status):
            advice = self._failure_advice or fit.message
            raise ValueError(f"The fit ended as {fit.status}. {advice}")
        if not fit.converged and options.max_steps != 0:
            warnings.warn("The fit did not converge. Raise max_iter or tol.", ConvergenceWarning, 3)
        return fit


class GaussianMixture(DensityMixin, _Estimator):
    """scikit-learn's `GaussianMixture` on jaxem's engine. It also accepts `sample_weight` and NaN.

    The arguments and attributes that are not listed here are those of scikit-learn.

    Args:
        tol: the total log-likelihood still to be gained, in nats, at which to stop.
        reg_covar: added to the variances in each M step. Any value but 0 disables acceleration.
        n_init: the number of starts. By default 3, and up to 10 if all of those are degenerate or
            spurious.
        random_state: the seed of the starts. None is equivalent to 0.
        prior: as for `jaxem.fit`. "weak" prevents a collapse whatever the units of the data.

    Attributes:
        fit_: the `jaxem.Fit`.
    """

    _failure_advice = (
        "A component collapsed or became empty. Use prior='weak', reg_covar, or fewer components."
    )

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = DEFAULT_TOL,
        reg_covar: float = 0.0,
        max_iter: int = DEFAULT_MAX_STEPS,
        n_init: int | None = None,
        init_params: str = "kmeans",
        weights_init: ArrayLike | None = None,
        means_init: ArrayLike | None = None,
        precisions_init: ArrayLike | None = None,
        random_state: RandomStateOption = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        prior: Prior = None,
    ) -> None:
        self.n_components, self.covariance_type = n_components, covariance_type
        self.tol, self.reg_covar, self.max_iter, self.n_init = tol, reg_covar, max_iter, n_init
        self.init_params, self.weights_init = init_params, weights_init
        self.means_init, self.precisions_init = means_init, precisions_init
        self.random_state, self.warm_start, self.prior = random_state, warm_start, prior
        self.verbose, self.verbose_interval = verbose, verbose_interval

    def fit(self, X: ArrayInput, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the mixture.

        Args:
            X: (rows, columns) observations. NaN is a missing value.
            y: ignored.
            sample_weight: (rows,) frequencies.

        Returns:
            The estimator.
        """
        self._validate_arguments()
        sample_weight = _align_weights(X, sample_weight)
        is_warm_start = self.warm_start and hasattr(self, "fit_")
        model = self._make_model()
        X = self._parse_input(X, reset=not is_warm_start, min_rows=max(2, model.k))
        start = (self._get_fitted_params() if is_warm_start else self._get_start()).as_dict()
        if self.reg_covar:
            model = Mixture(_RidgeGaussian(self.covariance_type, self.reg_covar), self.n_components)
        fields = zip(model.Params.domains, start.values(), strict=True)
        init = {name: value for name, value in fields if value is not None}
        options = FitOptions(
            init=init,
            restarts=self.n_init if len(init) < len(start) else None,
            tol=self.tol,
            max_steps=self.max_iter,
            accelerator=None if self.reg_covar else "auto",
            prior=self.prior,
            progress=bool(self.verbose),
        )
        self._set_fitted_attributes(self._fit_model(model, X, sample_weight, options))
        return self

    def fit_predict(
        self, X: ArrayInput, y: object = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        """Call `fit`, and return the (rows,) most probable components of `X`."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: ArrayInput) -> np.ndarray:
        """Return the (rows,) most probable components of the (rows, columns) `X`."""
        X = self._parse_input(X)
        return np.asarray(predict(self._get_current_fit(), X))

    def predict_proba(self, X: ArrayInput) -> np.ndarray:
        """Return the (rows, n_components) responsibilities of the (rows, columns) `X`."""
        X = self._parse_input(X)
        return posterior(self._get_current_fit(), X).responsibilities

    def score_samples(self, X: ArrayInput) -> np.ndarray:
        """Return the (rows,) log-densities of the (rows, columns) `X`."""
        X = self._parse_input(X)
        return np.asarray(log_density(self._get_current_fit(), X))

    def score(
        self, X: ArrayInput, y: object = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the weighted mean log-density of the rows of `X`."""
        weights = _align_weights(X, sample_weight)
        return float(np.average(self.score_samples(X), weights=weights))

    def bic(self, X: ArrayInput, sample_weight: ArrayLike | None = None) -> float:
        """Return the Bayesian information criterion on `X`. Lower is better."""
        return float(self._evaluate(X, sample_weight).bic)

    def aic(self, X: ArrayInput, sample_weight: ArrayLike | None = None) -> float:
        """Return the Akaike information criterion on `X`. Lower is better."""
        return float(self._evaluate(X, sample_weight).aic)

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Draw rows from the fitted mixture.

        Args:
            n_samples: the number of rows.

        Returns:
            The (n_samples, columns) rows and their (n_samples,) components, sorted by component.
        """
        check_is_fitted(self)
        if n_samples < 1:
            raise ValueError(f"n_samples must be 1 or more, not {n_samples}.")
        rng, (k, d) = check_random_state(self.random_state), self.means_.shape
        covariances = self.covariances_
        if not self._has_covariance_matrices():
            covariances = covariances.reshape(k, -1, 1) * np.eye(d)
        covariances = np.broadcast_to(covariances, (k, d, d))
        counts = rng.multinomial(n_samples, self.weights_)
        component_rows = list(map(rng.multivariate_normal, self.means_, covariances, counts))
        return np.vstack(component_rows), np.repeat(np.arange(k), counts)

    def _validate_arguments(self) -> None:
        if self.init_params != "kmeans":
            raise ValueError(
                f"init_params={self.init_params!r} is not supported: the first start is k-means, "
                "and the others are k-means++. Omit it, or pass means_init."
            )
        if self.verbose_interval != 10:
            raise ValueError(
                f"verbose_interval={self.verbose_interval!r} is not supported, because verbose "
                "shows a progress bar. Omit it."
            )
        if not isinstance(self.reg_covar, Real) or not 0 <= float(self.reg_covar) < np.inf:
            raise ValueError(
                f"reg_covar must be a finite number, 0 or more, not {self.reg_covar!r}."
            )
        if self.reg_covar and self.prior is not None:
            raise ValueError("Pass reg_covar or prior, and not both.")

    def _set_fitted_attributes(self, fit: Fit) -> None:
        self.weights_, self.means_, self.covariances_ = fit.params.as_dict().values()
        if self.reg_covar:  # the ridge affects only the M step, so `fit_` has the plain model
            model = self._make_model()
            layout = replace(fit.layout, params_type=model.Params)
            fit = replace(fit, model=model, layout=layout, params=self._get_fitted_params())
        self.fit_, self.converged_, self.n_iter_ = fit, bool(fit.converged), fit.n_steps
        self.lower_bound_ = float(fit.log_likelihood / fit.n_observations)
        self.lower_bounds_ = [self.lower_bound_]
        self.precisions_ = self._invert(self.covariances_)
        self.precisions_cholesky_ = np.sqrt(abs(self.precisions_))
        if self._has_covariance_matrices():
            self.precisions_cholesky_ = np.linalg.inv(np.linalg.cholesky(self.covariances_)).mT

    def _make_model(self) -> Mixture:
        return gaussian_mixture.GaussianMixture(self.n_components, self.covariance_type)

    def _make_params(self, *fields: ArrayLike | None) -> Params:
        return self._make_model().Params(*fields)

    def _get_start(self) -> Params:
        covariances = None if self.precisions_init is None else self._invert(self.precisions_init)
        return self._make_params(self.weights_init, self.means_init, covariances)

    def _get_fitted_params(self) -> Params:
        return self._make_params(self.weights_, self.means_, self.covariances_)

    def _get_current_fit(self) -> Fit:
        """Return `fit_` with the estimator's attributes, which a user may have assigned."""
        return replace(self.fit_, params=self._get_fitted_params())

    def _has_covariance_matrices(self) -> bool:
        return self.covariance_type in ("full", "tied")

    def _invert(self, matrices: ArrayLike) -> np.ndarray:
        array = np.asarray(matrices)
        return np.linalg.inv(array) if self._has_covariance_matrices() else 1 / array

    def _evaluate(self, X: ArrayInput, sample_weight: ArrayLike | None) -> Fit:
        data = Data(self._parse_input(X), _align_weights(X, sample_weight))
        return evaluate(self._make_model(), self._get_fitted_params(), data)


class Imputer(OneToOneFeatureMixin, TransformerMixin, _Estimator):
    """A transformer that replaces each NaN by its expectation given the rest of its row.

    Args:
        model: any model whose posterior has `values`. By default, ``jaxem.Gaussian()``.
        prior: as for `jaxem.fit`. With the default, collinear columns can be fitted.
        random_state: the seed of the starts. None is equivalent to 0.

    Attributes:
        fit_: the `jaxem.Fit`, from which `jaxem.impute` makes multiple imputations.
    """

    def __init__(
        self,
        model: Model | None = None,
        *,
        prior: Prior = "weak",
        random_state: RandomStateOption = None,
    ) -> None:
        self.model, self.prior, self.random_state = model, prior, random_state

    def fit(self, X: ArrayInput, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Args:
            X: (rows, columns) observations. NaN is a missing value.
            y: ignored.
            sample_weight: (rows,) frequencies.

        Returns:
            The estimator.
        """
        sample_weight = _align_weights(X, sample_weight)
        X = self._parse_input(X, reset=True)
        options = FitOptions(prior=self.prior)
        self.fit_ = self._fit_model(self.model or Gaussian(), X, sample_weight, options)
        self._compute_expectations(X[:1])  # raises now if the model cannot impute
        return self

    def transform(self, X: ArrayInput) -> np.ndarray:
        """Return a copy of the (rows, columns) `X` with each NaN replaced by its expectation."""
        X = self._parse_input(X, copy=True)
        if (is_missing := np.isnan(X)).any():
            X[is_missing] = self._compute_expectations(X)[is_missing]
        return X

    def _compute_expectations(self, X: np.ndarray) -> np.ndarray:
        has_posterior = supports(self.fit_.model, SupportsPosterior)
        values = getattr(posterior(self.fit_, X), "values", None) if has_posterior else None
        if values is None:
            raise TypeError(f"{self.model!r} imputes no values. Use a Gaussian, t or factor model.")
        return values
