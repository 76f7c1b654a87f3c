"""The M step: the model's own where that suffices, and otherwise a numerical maximum of Q."""

import jax.numpy as jnp
from jax import Array

from jaxem.core import hooks
from jaxem.core.fixed import get_fixed_masks
from jaxem.core.model import Model
from jaxem.core.newton import MAX_COORDINATES, maximize
from jaxem.core.params import Layout, is_in_domain
from jaxem.core.spec import resolve_model
from jaxem.core.types import PyTree


def needs_solver(model: Model, layout: Layout) -> bool:
    """Fixed entries change the M step of the others, unless the model declares otherwise."""
    spec = resolve_model(model)
    return not spec.has_m_step or any(
        not spec.fields[name].is_proportion and not (spec.fields[name].is_separable and mask.all())
        for name, mask in get_fixed_masks(model, layout).items()
    )


def validate_m_step(model: Model, layout: Layout) -> None:
    """Raise ValueError if the M step needs the solver and cannot use it."""
    if not needs_solver(model, layout):
        return
    if not resolve_model(model).has_q:
        raise ValueError(
            f"{type(model).__name__} defines no q, which is needed to solve an M step that is "
            "absent or has fixed parameters. Define q, or define m_step and pass fixed=None."
        )
    if layout.n_coordinates > MAX_COORDINATES:
        raise ValueError(
            f"The M step would be solved for {layout.n_coordinates:,} free parameters, and the "
            f"limit is {MAX_COORDINATES:,}. Define the constrained m_step in a subclass."
        )


def m_step(model: Model, layout: Layout, stats: PyTree, previous: Array) -> Array:
    """Return the flat parameters that maximize Q, with the fixed entries of `previous`."""
    validate_m_step(model, layout)
    point = previous
    if resolve_model(model).has_m_step:
        point = layout.flatten(model.m_step(stats, layout.unflatten(previous)))
        point = point.astype(previous.dtype)
    if layout.fixed:
        point = layout.project(jnp.where(layout.free, point, previous))
    if needs_solver(model, layout):
        point = solve_m_step(model, layout, stats, previous, point)
    return point


def solve_m_step(
    model: Model, layout: Layout, stats: PyTree, previous: Array, guess: Array
) -> Array:
    """Maximize Q by Newton's method, from `guess` if that is better than `previous`."""

    def compute_q(point: Array, arguments: tuple[Model, PyTree, Array]) -> Array:
        model, stats, previous = arguments
        params = layout.unflatten(point)
        q = model.q(params, stats, layout.unflatten(previous))
        return q + hooks.compute_custom_log_prior(model, params)

    arguments = model, stats, previous
    is_better = compute_q(guess, arguments) >= compute_q(previous, arguments)
    start = jnp.where(is_in_domain(layout.unflatten(guess)) & is_better, guess, previous)
    return maximize(compute_q, start, arguments, layout)
