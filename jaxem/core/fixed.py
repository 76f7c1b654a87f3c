"""The `fixed` option: the entries that a fit must not change."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxem.core import hooks
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.core.shape_cache import cache_by_shape
from jaxem.core.spec import resolve_model

#: Field names, or a dict from field names to masks that are true where an entry is fixed.
FixedOption = Mapping[str, ArrayLike] | Iterable[str] | None


def apply_fixed(model: Model, layout: Layout, fixed: FixedOption) -> tuple[Model, Layout]:
    """Mark the model's constants and the user's `fixed` entries, and adapt the model to them."""
    mask = _parse_mask(layout, () if fixed is None else fixed)
    model = hooks.apply_fixed_entries(model, _split_mask_by_field(layout, mask))
    mask |= _get_constant_mask(model, layout)
    layout = replace(layout, fixed=mask.tobytes() if mask.any() else b"")
    return model, replace(layout, n_unidentified=_count_unidentified_directions(model, layout))


def get_fixed_masks(model: Model, layout: Layout) -> dict[str, np.ndarray]:
    """Return the masks of the fields in which the user has fixed entries."""
    if not layout.fixed:
        return {}
    return _split_mask_by_field(layout, ~layout.free & ~_get_constant_mask(model, layout))


@cache_by_shape
def _count_unidentified_directions(model: Model, layout: Layout) -> int:
    params = jax.eval_shape(lambda: layout.unflatten(jnp.zeros(layout.size)))
    return len(jax.eval_shape(hooks.get_unidentified_directions, model, params))


def _get_constant_mask(model: Model, layout: Layout) -> np.ndarray:
    fields = zip(resolve_model(model).fields.values(), layout.shapes, strict=True)
    return np.concatenate([np.broadcast_to(spec.constant, shape).ravel() for spec, shape in fields])


def _parse_mask(layout: Layout, fixed: Mapping[str, ArrayLike] | Iterable[str]) -> np.ndarray:
    names = layout.field_names
    if not isinstance(fixed, Iterable):
        raise TypeError(f"fixed must be a list of names among {names}, or a dict of their masks.")
    if not isinstance(fixed, Mapping):
        fixed = dict.fromkeys([fixed] if isinstance(fixed, str) else fixed, True)
    for name in fixed.keys() - names:
        raise ValueError(f"fixed has the unknown field {name!r}. The fields are {names}.")

    masks = []
    for name, domain, free, _ in layout.iterate_fields():
        if name not in fixed:
            masks.append(np.zeros(free.size, bool))
            continue
        mask = np.asarray(fixed[name])
        if mask.dtype.kind not in "biu" or not np.isin(mask, (0, 1)).all():
            raise TypeError(
                f"fixed[{name!r}] must be a mask of True and False. The values come from init."
            )
        if mask.shape not in ((), free.shape):
            raise ValueError(
                f"fixed[{name!r}] has shape {mask.shape}, but must have shape {free.shape}: one "
                "mask applies to all datasets."
            )
        mask = np.broadcast_to(mask.astype(bool), free.shape)
        if domain.is_symmetric and (mask != mask.mT).any():
            raise ValueError(f"fixed[{name!r}] must be symmetric. Fix [i, j] and [j, i] together.")
        masks.append(mask.ravel())
    return np.concatenate(masks)


def _split_mask_by_field(layout: Layout, mask: np.ndarray) -> dict[str, np.ndarray]:
    return {name: x for name, x in layout.unflatten(mask).as_dict().items() if x.any()}
