"""Calls of a model's optional methods, each with its default for a model that lacks the method."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxem.core import capabilities
from jaxem.core.array_specs import ARRAY_SPECS
from jaxem.core.capabilities import require_capability, supports
from jaxem.core.data import Data, get_observed_noise, is_valid_weight
from jaxem.core.model import Model, is_grouped
from jaxem.core.params import Params
from jaxem.core.spec import resolve_model
from jaxem.core.types import NumpyOrJaxArray, PyTree, ValidationRule
from jaxem.core.units import Units
from jaxem.core.validation_issue import ValidationIssue

ModelT = TypeVar("ModelT", bound=Model)

# Validation


def check_values(model: Model, data: Data) -> Iterable[ValidationRule]:
    return model.check(data) if supports(model, capabilities.SupportsValueChecks) else ()


def check_arrays(model: Model, data: Data) -> Iterable[ValidationRule]:
    return model.check_arrays(data) if supports(model, capabilities.SupportsArrayChecks) else ()


def check_estimable(model: Model, data: Data) -> Iterable[ValidationRule]:
    return (
        model.check_estimable(data)
        if supports(model, capabilities.SupportsEstimabilityChecks)
        else ()
    )


def find_invalid_infinities(model: Model, values: NumpyOrJaxArray) -> NumpyOrJaxArray:
    if supports(model, capabilities.SupportsInfiniteValues):
        return model.find_invalid_infinities(values)
    return (values == np.inf) | (values == -np.inf)


def diagnose_data(model: Model, data: Data) -> ValidationIssue | None:
    issue = model.diagnose(data) if supports(model, capabilities.SupportsDiagnosis) else None
    return (ValidationIssue(issue) if issue else None) if isinstance(issue, str) else issue


# Sizes


def count_observations(model: Model, data: Data) -> Array:
    if supports(model, capabilities.SupportsObservationCount):
        return model.n_observations(data)
    return jnp.where(jnp.isnan(data.values).all(-1), 0, data.weights).sum()


def count_columns(model: Model, params: Params) -> int:
    return model.n_columns(params) if supports(model, capabilities.SupportsColumnCount) else 1


# Fields


def get_known_values(model: Model) -> Mapping[str, ArrayLike]:
    return model.known if supports(model, capabilities.SupportsKnownValues) else {}


def apply_fixed_entries(model: ModelT, masks: Mapping[str, np.ndarray]) -> ModelT:
    if supports(model, capabilities.SupportsFixedEntries):
        return cast(ModelT, model.with_fixed_entries(masks))
    return model


def get_unidentified_directions(model: Model, params: Params) -> list[Params]:
    return (
        model.unidentified(params)
        if supports(model, capabilities.SupportsUnidentifiedDirections)
        else []
    )


def compute_custom_log_prior(model: Model, params: Params) -> ArrayLike:
    return model.log_prior(params) if supports(model, capabilities.SupportsLogPrior) else 0.0


# Precision and speed


def choose_units(model: Model, data: Data) -> Units:
    return model.units(data) if supports(model, capabilities.SupportsStandardization) else Units()


def convert_params(model: Model, params: Params, units: Units) -> Params:
    return (
        model.convert(params, units)
        if supports(model, capabilities.SupportsUnitConversion)
        else params
    )


def get_q_log_jacobian(model: Model, units: Units, data: Data) -> Array:
    if supports(model, capabilities.SupportsLatentUnits):
        return model.get_q_log_jacobian(units, data)
    return units.log_jacobian(data, include_missing=resolve_model(model).imputes_missing_values)


def estimate_rounding_error(model: Model, params: Params, units: Units) -> Array:
    if supports(model, capabilities.SupportsRoundingError):
        return model.rounding(params, units)
    return jnp.zeros(())


def get_term_magnitude(model: Model, data: Data) -> Array:
    if supports(model, capabilities.SupportsTermMagnitude):
        return model.get_term_magnitude(data)
    return jnp.maximum(data.weights.sum(), count_observations(model, data))


def compute_features(model: Model, data: Data) -> PyTree:
    return model.features(data) if supports(model, capabilities.SupportsFeatures) else None


def get_fast_variant(model: ModelT, column_count: int, k: int | None = None) -> ModelT | None:
    """`k` is the number of components, if `model` is one of them."""
    if not supports(model, capabilities.SupportsFastVariant):
        return None
    variant = model.quick(column_count) if k is None else model.quick(column_count, k)
    return cast(ModelT | None, variant)


# Restarts


def make_restart(model: Model, key: Array, data: Data) -> Params:
    if supports(model, capabilities.SupportsRestarts):
        return model.restart(key, data)
    return model.init(key, data)


def is_spurious(model: Model, params: Params, n_observations: Array) -> Array:
    if supports(model, capabilities.SupportsSpuriousMaxima):
        return model.is_thin(params, n_observations)
    return jnp.zeros((), bool)


def sort_params(model: Model, params: Params, final: Params) -> Params:
    return model.sort(params, final) if supports(model, capabilities.SupportsSorting) else params


def align_params(
    model: Model, params: Params, final: Params, reference: Params, fixed: Params
) -> Params:
    if supports(model, capabilities.SupportsAlignment):
        return model.align(params, final, reference, fixed)
    return params


# Using a fit


def compute_log_density(model: Model, params: Params, data: Data) -> Array:
    if supports(model, capabilities.SupportsLogDensity):
        return model.log_density(params, data)
    return jax.grad(lambda w: model.e_step(params, replace(data, weights=w))[1])(data.weights)


def simulate_values(model: Model, key: Array, params: Params, data: Data) -> Array:
    """Draw new values for every cell of `data`, given its other per-row arrays.

    A model whose cells are independent can use this function as its `draw_missing`.
    """
    sample = require_capability(model, capabilities.SupportsSampling).sample
    if resolve_model(model).values_are_counts:
        totals = jnp.nansum(data.values, 1)
        draw_row = jax.vmap(lambda key, total: sample(key, params, total))
        return draw_row(jax.random.split(key, len(totals)), totals)

    names = {*model.requires, *model.accepts, *["groups"] * is_grouped(model)}
    arrays, is_drawable = {}, jnp.ones((), bool)
    for name, array in data.arrays().items():
        spec = ARRAY_SPECS[name]
        if name not in names or spec.is_outcome:
            continue
        if spec.fill_value is not None:  # where the value is NaN, the entry may be any number
            is_usable = is_valid_weight(array)
            is_drawable &= is_usable
            array = jnp.where(is_usable, array, spec.fill_value)
        arrays[name] = array
    if data.noise is not None:
        arrays["noise"] = get_observed_noise(data)
    return jnp.where(is_drawable, sample(key, params, len(data.weights), **arrays), jnp.nan)
