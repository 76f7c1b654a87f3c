"""The optional methods of a model, as one protocol for each capability.

A model gets a capability by defining the protocol's member; it does not inherit from the protocol.
`params` is always an instance of ``model.Params``, and `data` is one dataset.

Each capability declares a `Combination`: how a mixture or a hidden Markov model derives it from
its components.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeGuard, TypeVar, cast

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxem.core.data import Data
from jaxem.core.params import Params
from jaxem.core.types import NumpyOrJaxArray, PyTree, ValidationRule
from jaxem.core.units import Units
from jaxem.core.validation_issue import ValidationIssue

if TYPE_CHECKING:
    from jaxem.core.accelerators import Accelerator
    from jaxem.core.model import Model
    from jaxem.core.prior import PseudoObservations

T = TypeVar("T")
MethodT = TypeVar("MethodT", bound=Callable[..., object])


class Combination(Enum):
    """How a composite model combines the results of its components."""

    SUM = auto()
    MAXIMUM = auto()
    ALL = auto()  # true if true for every component
    FIRST = auto()  # the first result that is not None
    CONCATENATE = auto()
    MAP = auto()  # one result for each component, assembled into the composite's structure
    PER_FIELD = auto()  # entries by field name, renamed to the composite's fields
    NOT_INHERITED = auto()  # the composite computes its own result, or lacks the capability


#: The name of each capability's member.
MEMBER_NAMES: dict[type, str] = {}
#: The combination rule of each capability.
COMBINATIONS: dict[type, Combination] = {}


def capability(combination: Combination) -> Callable[[type[T]], type[T]]:
    """Register a protocol with one member as a capability that `combination` combines."""

    def register(protocol: type[T]) -> type[T]:
        (MEMBER_NAMES[protocol],) = (name for name in vars(protocol) if name[0] != "_")
        COMBINATIONS[protocol] = combination
        return protocol

    return register


def supports(model: object, protocol: type[T]) -> TypeGuard[T]:
    """Return whether `model` has the capability `protocol`."""
    return hasattr(model, MEMBER_NAMES[protocol])


def require_capability(model: object, protocol: type[T]) -> T:
    """Return `model` as a `protocol`, or raise NotImplementedError if it is not one."""
    if not supports(model, protocol):
        name = MEMBER_NAMES[protocol]
        raise NotImplementedError(f"{type(model).__name__} does not define {name}().")
    return model


def available_if(condition: Callable[[Any], object]) -> Callable[[MethodT], MethodT]:
    """Decorate a method that exists only on instances for which `condition` is true."""

    def decorate(method: MethodT) -> MethodT:
        def bind(instance: object) -> object:
            if not condition(instance):
                raise AttributeError(f"{instance!r} does not support {method.__name__}().")
            return method.__get__(instance)

        return cast(MethodT, property(bind, doc=method.__doc__))

    return decorate


# Validation


@capability(Combination.CONCATENATE)
class SupportsValueChecks(Protocol):
    def check(self, data: Data) -> Iterable[ValidationRule]:
        """Yield ``(invalid, message)`` for each rule of the support.

        `invalid` is a mask of cells of `values`, or of rows. The arrays belong to NumPy or JAX and
        may have a leading axis of datasets, so use operators. Raise ValueError for a wrong shape.
        """


@capability(Combination.CONCATENATE)
class SupportsArrayChecks(Protocol):
    def check_arrays(self, data: Data) -> Iterable[ValidationRule]:
        """Yield rules as `check` does, for the arrays of `Data` other than `values`."""


@capability(Combination.NOT_INHERITED)
class SupportsInfiniteValues(Protocol):
    def find_invalid_infinities(self, values: NumpyOrJaxArray) -> NumpyOrJaxArray:
        """Return a mask of the infinite `values` that are invalid. By default all of them are."""


@capability(Combination.CONCATENATE)
class SupportsEstimabilityChecks(Protocol):
    def check_estimable(self, data: Data) -> Iterable[ValidationRule]:
        """Yield rules for data that have no maximum, where the fit itself would not detect that.

        `data` holds NumPy arrays with a leading axis of datasets. Each mask is (datasets,) or
        (datasets, columns).
        """


@capability(Combination.FIRST)
class SupportsDiagnosis(Protocol):
    def diagnose(self, data: Data) -> ValidationIssue | str | None:
        """Return why these NumPy data have no maximum, or None. It is called after a failure."""


# The meaning of the data


@capability(Combination.NOT_INHERITED)
class SupportsRowVectors(Protocol):
    @property
    def vector_is_row(self) -> bool:
        """Whether a vector of data is one row, and not one column."""


@capability(Combination.NOT_INHERITED)
class SupportsCountedObservations(Protocol):
    @property
    def values_are_counts(self) -> bool:
        """Whether the values count independent observations, which a bootstrap resamples."""


@capability(Combination.NOT_INHERITED)
class SupportsObservationCount(Protocol):
    def n_observations(self, data: Data) -> Array:
        """Return the sample size in the BIC. The default is the weight of the observed rows."""


@capability(Combination.MAXIMUM)
class SupportsColumnCount(Protocol):
    def n_columns(self, params: Params) -> int:
        """Return the number of columns that `params` describe. They may have leading axes."""


@capability(Combination.ALL)
class SupportsMissingValueTerms(Protocol):
    @property
    def imputes_missing_values(self) -> bool:
        """Whether Q has a term for each cell that is missing or censored."""


# Fields


@capability(Combination.PER_FIELD)
class SupportsConstants(Protocol):
    @property
    def constants(self) -> Mapping[str, bool | np.ndarray]:
        """By field name: True if it is never fitted, or a mask of the entries that are always 0."""


@capability(Combination.PER_FIELD)
class SupportsKnownValues(Protocol):
    @property
    def known(self) -> Mapping[str, ArrayLike]:
        """By field name, the values of the constant fields that are settings of the model."""


@capability(Combination.PER_FIELD)
class SupportsColumnNames(Protocol):
    @property
    def column_axes(self) -> Mapping[str, tuple[str | None, ...]]:
        """By field name: for each trailing axis, the array of `Data` whose columns it indexes."""


@capability(Combination.PER_FIELD)
class SupportsSeparableFields(Protocol):
    @property
    def separable_fields(self) -> Collection[str]:
        """The fields that can be fixed entirely without changing the M step of the others."""


@capability(Combination.NOT_INHERITED)
class SupportsProportionFields(Protocol):
    @property
    def proportion_fields(self) -> Collection[str]:
        """The simplex fields whose M step normalizes counts, so that any entry can be fixed."""


@capability(Combination.MAP)
class SupportsFixedEntries(Protocol):
    def with_fixed_entries(self, masks: Mapping[str, np.ndarray]) -> Self:
        """Return the variant of the model for a fit in which the user fixes these entries."""


@capability(Combination.CONCATENATE)
class SupportsUnidentifiedDirections(Protocol):
    def unidentified(self, params: Params) -> list[Params]:
        """Return directions, shaped like `params`, along which the likelihood is constant."""


# Priors


@capability(Combination.SUM)
class SupportsLogPrior(Protocol):
    def log_prior(self, params: Params) -> ArrayLike:
        """Return a custom log prior. An `m_step` must then maximize `q` plus this term."""


@capability(Combination.MAP)
class SupportsConjugatePriors(Protocol):
    def imagine(self, prior: "PseudoObservations", previous: Params) -> PyTree:
        """Return the statistics of the pseudo-observations, shaped like those of `e_step`."""


@capability(Combination.MAP)
class SupportsWeakPrior(Protocol):
    def weak_prior(self, data: Data, k: int = 1) -> "PseudoObservations":
        """Return the prior of one of `k` components. It must follow a change of units of `data`.

        The default is one pseudo-observation from the parameters that `init` returns.
        """


# Precision


@capability(Combination.NOT_INHERITED)
class SupportsStandardization(Protocol):
    def units(self, data: Data) -> Units:
        """Return the units in which to fit `data`. The model must also define `convert`."""


@capability(Combination.MAP)
class SupportsUnitConversion(Protocol):
    def convert(self, params: Params, units: Units) -> Params:
        """Convert parameters that describe data to those that describe ``units.apply(data)``."""


@capability(Combination.NOT_INHERITED)
class SupportsLatentUnits(Protocol):
    def get_q_log_jacobian(self, units: Units, data: Data) -> Array:
        """Return the term that converts Q from `units` to the original units of `data`."""


@capability(Combination.MAXIMUM)
class SupportsRoundingError(Protocol):
    def rounding(self, params: Params, units: Units) -> Array:
        """Return the relative rounding error of the least precise parameter.

        The fit is DEGENERATE if this is NaN or reaches 1/256.
        """


@capability(Combination.MAXIMUM)
class SupportsTermMagnitude(Protocol):
    def get_term_magnitude(self, data: Data) -> Array:
        """Return the size of the terms that cancel in the log-likelihood and set its rounding."""


# Speed


@capability(Combination.MAP)
class SupportsFeatures(Protocol):
    def features(self, data: Data) -> PyTree:
        """Return arrays that depend on no parameter. Read them as ``data.features(self.features)``.

        The engine computes them once, before the loop.
        """


@capability(Combination.NOT_INHERITED)
class SupportsCompleteDataVariant(Protocol):
    @property
    def has_complete_data_variant(self) -> bool:
        """Whether the model reads `Data.complete` to run faster on data without NaN."""


@capability(Combination.MAP)
class SupportsFastVariant(Protocol):
    def quick(self, n_columns: int, k: int = 1) -> Self | None:
        """Return a faster, less accurate variant for use as one of `k` components, or None.

        A run that fails in the fast variant continues in the original model.
        """


@capability(Combination.NOT_INHERITED)
class SupportsCondensing(Protocol):
    def condense(self, data: Data) -> Data | None:
        """Return fewer weighted rows on which EM takes the same steps as on these NumPy data."""


# Iteration


@capability(Combination.NOT_INHERITED)
class SupportsExpandedStep(Protocol):
    def expanded_step(
        self, stats: PyTree, previous: Params, e_step: Callable[[Params], PyTree] | None
    ) -> Params:
        """Return a step that converges faster than `m_step` and never lowers the likelihood.

        Only accelerated fits use it. ``e_step(params)`` returns the statistics at other
        parameters, and is None for a stream.
        """


@capability(Combination.NOT_INHERITED)
class SupportsExactGap(Protocol):
    def gap(self, params: Params, stats: PyTree) -> Array:
        """Return an upper bound on the log-likelihood still to be gained, for the stopping rule."""


@capability(Combination.NOT_INHERITED)
class SupportsOwnAccelerator(Protocol):
    def accelerator(self, params: Params) -> "Accelerator | None":
        """Return the default accelerator for parameters of this shape, or None for SQUAREM."""


@capability(Combination.ALL)
class SupportsNonMonotoneSteps(Protocol):
    @property
    def is_monotone(self) -> bool:
        """Whether a plain step that lowers the objective is an error. The default is True."""


# Restarts and the order of components


@capability(Combination.NOT_INHERITED)
class SupportsRestarts(Protocol):
    def restart(self, key: Array, data: Data) -> Params:
        """Return a start after the first, which should depend on `key`. The default is `init`."""


@capability(Combination.NOT_INHERITED)
class SupportsDiverseStarts(Protocol):
    def propose_start(self, key: Array, data: Data, index: Array) -> Params:
        """Return a start unlike those of `init`, `restart` and the lower values of `index`."""


@capability(Combination.NOT_INHERITED)
class SupportsMoves(Protocol):
    def propose_move(self, key: Array, params: Params, data: Data, index: Array) -> Params:
        """Return a random start that keeps a part of the local maximum `params`."""


@capability(Combination.MAP)
class SupportsMisfit(Protocol):
    def measure_misfit(self, params: Params, data: Data) -> Array:
        """Return a χ² statistic of fit over its degrees of freedom, or NaN if there is none.

        The search for the best maximum ends sooner where it is low.
        """


@capability(Combination.NOT_INHERITED)
class SupportsPartialStarts(Protocol):
    def complete_start(
        self, start: Params, data: Data, insert_given: Callable[[Params], Params]
    ) -> Params:
        """Adapt an automatic `start` to the fields of a partial `init`, which the function sets."""


@capability(Combination.NOT_INHERITED)
class SupportsNesting(Protocol):
    def get_nesting(self) -> tuple["Model", int]:
        """Return the model with one component, and this one's count. `select` links their fits."""


@capability(Combination.NOT_INHERITED)
class SupportsResizing(Protocol):
    def resize_fit(
        self, key: Array, source: "Model", params: Params, data: Data, index: Array
    ) -> Params:
        """Return start `index` from the fit `params` of `source`, which has k ± 1 components."""


@capability(Combination.NOT_INHERITED)
class SupportsEmbedding(Protocol):
    def embed_fit(self, source: "Model", params: Params) -> Params:
        """Return parameters with the likelihood of `params`, whose model has fewer components."""


@capability(Combination.NOT_INHERITED)
class SupportsSpuriousMaxima(Protocol):
    def is_thin(self, params: Params, n_observations: Array) -> Array:
        """Return whether this maximum is spurious, so that any non-degenerate one outranks it."""


@capability(Combination.MAP)
class SupportsSorting(Protocol):
    def sort(self, params: Params, final: Params) -> Params:
        """Relabel `params` by the permutation or rotation that puts `final` in canonical order."""


@capability(Combination.NOT_INHERITED)
class SupportsComponentMatching(Protocol):
    def mismatch(self, params: Params, reference: Params, data: Data) -> Array:
        """Return (k, k) divergences between the components of `reference` and of `params`."""


@capability(Combination.NOT_INHERITED)
class SupportsRelabeling(Protocol):
    def relabel(self, params: Params, order: Array) -> Params:
        """Return `params` with the components `order[0]`, `order[1]` and so on."""


@capability(Combination.MAP)
class SupportsAlignment(Protocol):
    def align(self, params: Params, final: Params, reference: Params, fixed: Params) -> Params:
        """Apply to `params` the symmetry of the likelihood that moves `final` nearest `reference`.

        `fixed` holds a mask for each field, and the symmetry must preserve those entries of
        `final`. The distance should not depend on the units of the data. The labels of components
        are matched beforehand, by `mismatch` and `relabel`.
        """


# Using a fit


@capability(Combination.NOT_INHERITED)
class SupportsLogDensity(Protocol):
    def log_density(self, params: Params, data: Data) -> Array:
        """Return (rows,) log-densities. By default, the derivatives of `e_step` by the weights."""


@capability(Combination.NOT_INHERITED)
class SupportsPosterior(Protocol):
    def posterior(self, params: Params, data: Data) -> PyTree:
        """Return the posterior of the latent variables, as a named tuple of (rows, ...) arrays."""


@capability(Combination.NOT_INHERITED)
class SupportsFiltering(Protocol):
    def filtered_posterior(self, params: Params, data: Data) -> PyTree:
        """Return `posterior` for each step of a sequence, given no later step."""


@capability(Combination.NOT_INHERITED)
class SupportsPrediction(Protocol):
    def predict(self, params: Params, data: Data) -> Array:
        """Return the (rows,) most probable labels."""


@capability(Combination.NOT_INHERITED)
class SupportsForecasting(Protocol):
    def forecast(self, params: Params, data: Data, last_row_indices: Array, steps: int) -> PyTree:
        """Return a named tuple of (sequences, steps, ...) arrays for the steps after these rows."""


@capability(Combination.MAP)
class SupportsSampling(Protocol):
    def sample(self, key: Array, params: Params, n: int) -> Array:
        """Draw `n` observations. Further per-row arrays are passed as keywords."""


@capability(Combination.MAP)
class SupportsImputation(Protocol):
    def draw_missing(self, key: Array, params: Params, data: Data) -> Array:
        """Return (rows, columns) values whose missing cells are drawn given all observed ones.

        The other cells of the result are ignored.
        """
