"""Fits in one versioned .npz file, without pickle. docs/data-stack.md describes the format."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import jax
import numpy as np

from jaxem.core.accelerators import Accelerator
from jaxem.core.fixed import apply_fixed, get_fixed_masks
from jaxem.core.history import History
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.inputs.column_metadata import ColumnMetadata
from jaxem.results.fit_result import Fit, concatenate
from jaxem.results.npz_io import OPTIONAL_COUNT_KEYS, read_arrays, write_arrays
from jaxem.runtime.compilation import use_float64
from jaxem.serialization.json_encoding import (
    Json,
    decode_label,
    decode_value,
    encode_built_in,
    encode_value,
)

Arrays = dict[str, np.ndarray]

FORMAT_VERSION = 1
# These keys are part of the format. A renamed attribute must keep its stored key.
_NUMERIC_KEYS = (
    "log_likelihood",
    "objective",
    "status",
    "n_steps",
    "n_likelihood_evaluations",
    "n_observations",
)
_HISTORY_KEYS = ("log_likelihood", "q", "objective")
_OTHER_ACCELERATOR = "other"


def save(path: str | PathLike[str], fits: Fit) -> None:
    """Write one fit or a batch to a file, which is replaced atomically.

    Args:
        path: the file's exact path. No suffix is added.
        fits: the result of a fit. A model with custom code is not stored, and must be passed to
            `load`.
    """
    if not isinstance(fits, Fit):
        raise TypeError(f"fits must be a result of fit or fit_batch, not a {type(fits).__name__}.")
    batch = concatenate([fits])
    messages, message_indices = np.unique(batch.message.astype(str), return_inverse=True)
    keys = _NUMERIC_KEYS + (OPTIONAL_COUNT_KEYS if np.any(batch.n_starts) else ())
    arrays = {key: getattr(batch, key) for key in keys} | {"message": message_indices}
    arrays |= _add_prefix("params", batch.params.as_dict())
    arrays |= _add_prefix("fixed", get_fixed_masks(fits.model, fits.layout))
    if batch.history:
        arrays |= _add_prefix("history/params", batch.history.params.as_dict())
        arrays |= _add_prefix("history", {x: getattr(batch.history, x) for x in _HISTORY_KEYS})
    accelerator = fits.accelerator and (encode_built_in(fits.accelerator) or _OTHER_ACCELERATOR)
    header = {
        "version": FORMAT_VERSION,
        "batched": fits.batched,
        "class": type(fits.model).__name__,
        "model": encode_built_in(fits.model),
        "prior": encode_value(fits.model.prior),
        "accelerator": accelerator,
        "dtype": np.dtype(fits.dtype).name,
        "messages": messages.tolist(),
        "naming": _encode_metadata(fits.naming),
        "keys": encode_value(batch.keys),
    }
    arrays["jaxem"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    write_arrays(Path(path), arrays)


@use_float64
def load(path: str | PathLike[str], model: Model | None = None) -> Fit:
    """Read a file that `save` wrote, in this or any earlier release.

    Args:
        path: the file's path.
        model: the model that was fitted. It is needed only if it has custom code.

    Returns:
        The fit or batch that was saved.

    Raises:
        ValueError: if the file is damaged, has a later format, or needs `model`.
    """
    remedy = "Restore it from a copy, or fit again."
    arrays = read_arrays(Path(path), remedy)
    try:
        header = json.loads(arrays["jaxem"].tobytes())
        is_newer = header["version"] > FORMAT_VERSION
        if not is_newer and header.get("model") is not None:
            return _build_fit(header, arrays, decode_value(header["model"]))
        if not is_newer and type(model).__name__ == header["class"] and model is not None:
            return _build_fit(header, arrays, model)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or is not from jaxem ({error!r}). {remedy}") from None
    if is_newer:
        raise ValueError(
            f"{path} has format {header['version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade jaxem."
        )
    raise ValueError(
        f"{path} is a fit of a {header['class']}, whose code is not stored. Pass an instance of "
        "that class as model."
    )


def _build_fit(header: Json, arrays: Arrays, model: Model) -> Fit:
    params, history = model.Params(**_select_prefix("params", arrays)), None
    layout = Layout(model.Params, tuple(x.shape[1:] for x in params.as_dict().values()))
    model = model.with_prior(decode_value(header["prior"]))
    model, layout = apply_fixed(model, layout, _select_prefix("fixed", arrays))
    if history_params := _select_prefix("history/params", arrays):
        totals = {key: arrays[f"history/{key}"] for key in _HISTORY_KEYS}
        history = History(params=model.Params(**history_params), **totals)
    is_other_accelerator = header["accelerator"] == _OTHER_ACCELERATOR
    fits = Fit(
        model=model,
        layout=layout,
        params=params,
        message=np.array(header["messages"], object)[arrays["message"]],
        history=history,
        accelerator=Accelerator() if is_other_accelerator else decode_value(header["accelerator"]),
        dtype=np.dtype(header["dtype"]),
        naming=_decode_metadata(header["naming"]),
        keys=decode_value(header["keys"]),
        **{key: arrays[key] for key in _NUMERIC_KEYS},
        **{key: arrays.get(key, 0 * arrays["n_steps"]) for key in OPTIONAL_COUNT_KEYS},
    )
    if len(lengths := {len(x) for x in jax.tree.leaves(fits._get_dataset_fields())}) != 1:
        raise ValueError(f"its arrays have different numbers of datasets: {sorted(lengths)}")
    return fits if header["batched"] else fits[0]


def _encode_metadata(metadata: ColumnMetadata) -> Json:
    roles = {name: encode_value(x) for name, x in metadata.roles.items()}
    by = encode_value(metadata.by)
    return {"columns": metadata.columns, "backend": metadata.backend, "by": by, "roles": roles}


def _decode_metadata(encoded: Json) -> ColumnMetadata:
    def decode_names(names: Json) -> Json:
        return [*map(decode_label, names)] if isinstance(names, list) else decode_value(names)

    roles = {name: decode_names(x) for name, x in encoded["roles"].items()}
    by = decode_names(encoded["by"])
    return ColumnMetadata(encoded["columns"], encoded["backend"], by, roles)


def _add_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def _select_prefix(prefix: str, arrays: Arrays) -> Arrays:
    parts = ((*key.rpartition("/"), array) for key, array in arrays.items())
    return {name: array for key_prefix, _, name, array in parts if key_prefix == prefix}
