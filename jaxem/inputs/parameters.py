"""Validating the parameters that a user passes, as one set or as one set for each dataset."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxem.core import hooks
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.params import Layout, Params, ParamsLike
from jaxem.core.rows import normalize_rows
from jaxem.core.shape_cache import cache_by_shape
from jaxem.core.spec import resolve_model
from jaxem.inputs.arrays import parse_array
from jaxem.inputs.batch import Batch
from jaxem.inputs.memory import VECTORS_PER_RUN, require_memory
from jaxem.inputs.parameter_labels import AxisLabels, match_labels

Fields = dict[str, np.ndarray]


@cache_by_shape
def infer_layout(model: Model, template: Data) -> Layout:
    """Return the layout of the model's parameters for data with the shapes of `template`."""

    def initialize(model: Model, data: Data) -> Params:
        params = model.init(jax.random.key(0), normalize_rows(model, data))
        if not isinstance(params, model.Params):
            raise TypeError(f"{type(model).__name__}.init must return self.Params(...).")
        return params

    layout = Layout.from_params(jax.eval_shape(initialize, model, template))
    subject = f"{layout.size:,} parameters"
    require_memory(VECTORS_PER_RUN * layout.size, subject, "Use fewer columns, levels or states.")
    return layout


def parse_fields(model: Model, params: ParamsLike, argument_name: str) -> Fields:
    """Return the fields that `params` sets, in float64."""
    names = list(resolve_model(model).fields)
    fields = params.as_dict() if isinstance(params, Params) else params
    if not isinstance(fields, Mapping):
        raise TypeError(
            f"{argument_name} must be model.Params(...) or a dict with keys among {names}."
        )
    for name in fields.keys() - names:
        raise ValueError(f"{argument_name} has the unknown field {name!r}. The fields are {names}.")
    return {
        name: parse_array(value, f"{argument_name}[{name!r}]").astype(float)
        for name, value in fields.items()
        if value is not None
    }


def stack_fields(
    model: Model, fields: Fields, layout: Layout, batched: bool, argument_name: str
) -> Fields:
    """Validate `fields`, and give each a leading axis of datasets, of length 1 if it is shared.

    Known fields come from the model. In a batch, the NaN parameters of an invalid dataset are
    accepted, so that the other datasets can continue.
    """
    result, known_values = {}, hooks.get_known_values(model)
    for (name, spec), shape in zip(resolve_model(model).fields.items(), layout.shapes, strict=True):
        value, label = fields.get(name), f"{argument_name}[{name!r}]"
        if spec.is_known:
            known = np.asarray(known_values[name])
            if value is not None and (abs(value - known) > 1e-6 * abs(value)).any():
                raise ValueError(f"{label} is not what the model has, which is {known}. Omit it.")
            value = np.full(shape, known, float)
        if value is None:
            continue
        is_per_dataset = batched and value.ndim == len(shape) + 1 and len(value) > 0
        if value.shape[is_per_dataset:] != shape:
            expected = f"{shape}, with or without a leading axis of datasets" if batched else shape
            raise ValueError(f"{label} has shape {value.shape}. Give it {expected}.")
        value = value if is_per_dataset else value[None]
        is_valid = spec.domain.is_valid(value).reshape(len(value), -1).all(1)
        is_valid |= is_per_dataset & np.isnan(value).reshape(len(value), -1).all(1)
        if not is_valid.all():
            location = f" of dataset {is_valid.argmin()}" if is_per_dataset else ""
            raise ValueError(f"{label}{location} must be {spec.domain.requirement}.")
        if np.ndim(spec.constant) and (spec.constant & (value > 0)).any():
            raise ValueError(f"{label} must be 0 where an item has no such level.")
        result[name] = np.asarray(spec.domain.project(value))
    return result


def parse_parameters(
    model: Model, params: ParamsLike, layout: Layout, batch: Batch, argument_name: str
) -> tuple[Fields, Batch]:
    """Return the given fields as (datasets, ...) arrays, and `batch` with as many datasets."""
    params = match_labels(
        model, params, layout, AxisLabels(batch.metadata, batch.keys), argument_name
    )
    fields = parse_fields(model, params, argument_name)
    fields = stack_fields(model, fields, layout, batch.batched, argument_name)
    for name, value in fields.items():
        if len(value) > 1:
            batch = batch.broadcast(len(value), f"{argument_name}[{name!r}]")
    return broadcast_fields(fields, len(batch)), batch


def broadcast_fields(fields: Fields, dataset_count: int) -> Fields:
    return {name: np.broadcast_to(x, (dataset_count, *x.shape[1:])) for name, x in fields.items()}


def require_all_fields(model: Model, fields: Fields, argument_name: str) -> None:
    specs = resolve_model(model).fields
    if missing := [name for name in specs if name not in fields and not specs[name].is_known]:
        raise ValueError(f"{argument_name} lacks {missing}. Pass every field.")


def flatten_fields(layout: Layout, fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return (datasets, size) points from all fields, with or without their axis of datasets."""
    columns = [np.reshape(fields[x.name], (-1, x.free.size)) for x in layout.iterate_fields()]
    return np.concatenate(columns, axis=1)
