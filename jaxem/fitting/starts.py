"""Starting points. Each depends only on its dataset, the seed and the index of the start."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core import hooks
from jaxem.core.capabilities import (
    SupportsDiverseStarts,
    SupportsMoves,
    SupportsPartialStarts,
    SupportsResizing,
    require_capability,
    supports,
)
from jaxem.core.data import Data
from jaxem.core.loop import move_start_inside
from jaxem.core.model import Model
from jaxem.core.params import Layout, Params
from jaxem.core.prior import shrink_toward_prior
from jaxem.core.problem import convert_point
from jaxem.core.types import NumpyOrJaxArray
from jaxem.core.units import Units
from jaxem.runtime.compilation import Kernel
from jaxem.runtime.tiles import vmap_tile

_RESTART_INTERVAL = 3  # the other starts come from `propose_start`


class StartArguments(NamedTuple):
    """What the starts of one tile share.

    Attributes:
        init: the fields of the `init` option, with an axis of datasets whose length may be 1.
        start_index: the number of starts that each dataset has had.
        moves_start: whether to move the starts off the boundaries.
        active_count: the number of leading datasets that are not padding.
    """

    model: Model
    layout: Layout
    init: dict[str, NumpyOrJaxArray]
    seed: np.int64
    start_index: np.int32
    moves_start: np.bool_
    active_count: np.int32


class Neighbor(NamedTuple):
    """Fits from which to start, as (datasets, size) flat parameters in the data's own units.

    Attributes:
        model: a model with one component more or less than the one to be fitted.
        layout: of its parameters.
        points: its fits.
        own_points: earlier fits of the model to be fitted, which are the first start.
    """

    model: Model
    layout: Layout
    points: NumpyOrJaxArray
    own_points: NumpyOrJaxArray

    def select(self, indices: NumpyOrJaxArray) -> "Neighbor":
        return self._replace(points=self.points[indices], own_points=self.own_points[indices])


def _compute_starts(
    has_restarts: bool,
    arguments: StartArguments,
    tile: Data,
    units: Units,
    best_points: Array | None,
    neighbor: Neighbor | None,
) -> Array:
    """Return flat parameters in the working units: the fields of `init`, and automatic others.

    The automatic fields come from the (datasets, size) `best_points` or from `neighbor`, if given.
    Unless the plan `has_restarts`, only the first start is compiled.
    """
    model, layout, init, seed, start_index, moves_start, active_count = arguments
    index = jnp.asarray(start_index)
    given_fields = init.keys() - hooks.get_known_values(model).keys()
    init = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(tile.weights), *x.shape[1:])), init)
    key = jax.random.fold_in(jax.random.key(seed), index)

    def compute_start(
        data: Data,
        units: Units,
        init: dict[str, Array],
        best_point: Array | None,
        neighbor_points: tuple[Array, Array] | None,
    ) -> Array:
        if len(init) == len(layout.shapes):
            return layout.flatten(hooks.convert_params(model, layout.params_type(**init), units))

        def insert_given(params: Params) -> Params:
            params = shrink_toward_prior(units.prior, params)
            if not init:
                return params
            original = hooks.convert_params(model, params, units.inverse())
            return hooks.convert_params(model, original.replace(**init), units)

        if neighbor is not None and neighbor_points is not None:
            point, own_point = neighbor_points
            source = hooks.convert_params(neighbor.model, neighbor.layout.unflatten(point), units)
            resize = require_capability(model, SupportsResizing).resize_fit
            start = insert_given(resize(key, neighbor.model, source, data, index - 1))
            own_start = convert_point(model, layout, own_point, units)
            return jnp.where(index == 0, own_start, layout.flatten(start))
        if best_point is not None:
            best = layout.unflatten(best_point)
            start = require_capability(model, SupportsMoves).propose_move(key, best, data, index)
        else:
            start = _make_start(model, key, data, index) if has_restarts else model.init(key, data)
        if given_fields and supports(model, SupportsPartialStarts):
            return layout.flatten(model.complete_start(start, data, insert_given)).astype(float)
        return layout.flatten(insert_given(start)).astype(float)

    is_active = jnp.arange(len(tile.weights), dtype="int32") < active_count
    sources = best_points, neighbor and (neighbor.points, neighbor.own_points)
    starts = vmap_tile(
        compute_start, model, layout, tile, units, init, *sources, is_active=is_active
    )
    return jax.vmap(lambda start: move_start_inside(layout, start, moves_start))(starts)


def _make_start(model: Model, key: Array, data: Data, index: Array) -> Params:
    """Return the result of `init` for `index` 0, and then of `propose_start` or `restart`."""
    restart = partial(hooks.make_restart, model)
    branches: list[Callable[[Array, Data], Params]] = [model.init, restart]
    branch_index = jnp.minimum(index, 1)
    if supports(model, SupportsDiverseStarts):
        branches.append(partial(model.propose_start, index=index - 1 - index // _RESTART_INTERVAL))
        branch_index = jnp.where(index % _RESTART_INTERVAL == 0, branch_index, 2)
    return jax.lax.switch(branch_index, branches, key, data)


compute_starts = Kernel(_compute_starts, "has_restarts", has_large_graph=True)
