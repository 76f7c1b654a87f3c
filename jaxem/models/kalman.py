"""The filter of Kalman (1960) and the smoother of Rauch, Tung and Striebel (1965), in square roots.

At each step the state is ``predicted mean + predicted factor @ ζ`` before its observation, and
``filtered mean + filtered factor @ ξ`` after it. The transition adds ``noise factor @ η``. The
vectors ζ, ξ and η are standard normal. The filter transforms them into one another, and the
smoother applies those transformations in reverse. The state has n entries, and an observation d.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.kernel_config import KernelConfig
from jaxem.core.linalg import product
from jaxem.core.scans import scan_in_chunks
from jaxem.models.square_root_form import (
    apply_matrix,
    condition_standard_normal,
    decompose_lq,
    to_covariance,
    transform_covariance,
)


class StateEstimate(NamedTuple):
    """A Gaussian distribution of the state.

    Attributes:
        mean: (n, 1), or (n, 1 + n) coefficients of an affine function of an earlier state.
        factor: (n, n) square root of the covariance.
    """

    mean: Array
    factor: Array


class Dynamics(NamedTuple):
    """The distribution of the states.

    Attributes:
        initial_state: the distribution at the first step of a sequence.
        transition_matrix: (n, n).
        noise_factor: (n, n) Cholesky factor of the transition covariance.
    """

    initial_state: StateEstimate
    transition_matrix: Array
    noise_factor: Array


class MeasurementUpdate(NamedTuple):
    """The result of conditioning on an observation, with ``ζ = shift + contraction @ ξ``.

    Attributes:
        state: the filtered state.
        shift: (n, 1) posterior mean of ζ.
        contraction: (n, n) triangular factor of the posterior covariance of ζ.
        residual: (d, 1) observation minus its filtered mean.
    """

    state: StateEstimate
    shift: Array
    contraction: Array
    residual: Array


class FilterOutput(NamedTuple):
    """The output of the filter, with a leading axis of steps.

    Attributes:
        update: the measurement update.
        rotation: (n, 2 n) orthonormal rows that map (ξ, η) to the next step's ζ.
    """

    update: MeasurementUpdate
    rotation: Array


class Moments(NamedTuple):
    """The mean and the covariance of a Gaussian vector."""

    mean: Array
    covariance: Array


class _FilterInput(NamedTuple):
    observation_matrix: Array | None  # None if it is the same at every step
    observation: Array
    is_first: Array


class _BackwardKernel(NamedTuple):
    """One step's ζ is ``matrix @ (a later ζ) + noise``."""

    matrix: Array
    noise: Moments


def update_state(
    predicted: StateEstimate, observation_matrix: Array, observation: Array
) -> MeasurementUpdate:
    """Condition the state on ``observation ~ N(observation_matrix @ state, I)``."""
    innovation = observation - product(observation_matrix, predicted.mean)
    loadings = product(observation_matrix, predicted.factor)  # (d, n): of the observation on ζ
    gain, contraction = condition_standard_normal(loadings)
    shift = product(gain, innovation)
    filtered = StateEstimate(
        predicted.mean + product(predicted.factor, shift), product(predicted.factor, contraction)
    )
    return MeasurementUpdate(filtered, shift, contraction, innovation - product(loadings, shift))


def predict_state(
    state: StateEstimate, transition_matrix: Array, noise_factor: Array
) -> tuple[StateEstimate, Array]:
    """Return the state one step later, and the `rotation` of `FilterOutput`."""
    joint_factor = jnp.hstack([product(transition_matrix, state.factor), noise_factor])
    factor, rotation = decompose_lq(joint_factor)
    return StateEstimate(product(transition_matrix, state.mean), factor), rotation


def run_filter(
    dynamics: Dynamics,
    observation_matrices: Array,
    observations: Array,
    is_first: Array,
    config: KernelConfig,
) -> FilterOutput:
    """Filter observations whose noise has been whitened to N(0, I).

    Args:
        dynamics: the distribution of the states.
        observation_matrices: (steps, d, n), or (d, n) for the same matrix at every step.
        observations: (steps, d).
        is_first: (steps,) mask of the steps that begin a sequence.
        config: the size limits of the scan.
    """
    initial_state, transition_matrix, noise_factor = dynamics
    n, d = len(transition_matrix), observations.shape[1]

    def filter_step(
        state: StateEstimate, inputs: _FilterInput
    ) -> tuple[StateEstimate, FilterOutput]:
        matrix, observation, is_first = inputs
        # A constant occupies column 0 of the coefficients of an affine function.
        constant = jnp.eye(1, state.mean.shape[1], dtype=observation.dtype)
        reset_state = StateEstimate(initial_state.mean * constant, initial_state.factor)
        state = jax.tree.map(partial(jnp.where, is_first), reset_state, state)
        matrix = observation_matrices if matrix is None else matrix
        update = update_state(state, matrix, observation[:, None] * constant)
        predicted, rotation = predict_state(update.state, transition_matrix, noise_factor)
        return predicted, FilterOutput(update, rotation)

    def summarize_chunk(chunk: _FilterInput) -> tuple[StateEstimate, Array]:
        """Return the final state and the whitened errors, as affine functions of the start."""
        identity_map = jnp.eye(n, 1 + n, 1, observations.dtype)
        known_state = StateEstimate(identity_map, jnp.zeros_like(initial_state.factor))
        final_state, output = jax.lax.scan(filter_step, known_state, chunk)
        errors = jnp.concatenate([output.update.shift, output.update.residual], 1)
        return final_state, errors.reshape(-1, 1 + n)

    def apply_summary(state: StateEstimate, summary: tuple[StateEstimate, Array]) -> StateEstimate:
        final_state, errors = summary
        state = update_state(state, -errors[:, 1:], errors[:, :1]).state
        state, _ = predict_state(state, final_state.mean[:, 1:], final_state.factor)
        return state._replace(mean=state.mean + final_state.mean[:, :1])

    varying_matrices = observation_matrices if observation_matrices.ndim == 3 else None
    inputs = _FilterInput(varying_matrices, observations, is_first)
    summary_cost = n * n * (n + d) // 4
    # A gradient recomputes each step, which is faster than storing its many small terms.
    step = jax.checkpoint(filter_step, prevent_cse=False)
    return scan_in_chunks(
        step, initial_state, inputs, summarize_chunk, apply_summary, summary_cost, config
    )


def run_smoother(filter_output: FilterOutput, is_last: Array, config: KernelConfig) -> Moments:
    """Return the (steps, 2 n) means and the covariances of (ξ, η), given the whole sequence.

    Args:
        filter_output: the result of `run_filter`.
        is_last: (steps,) mask of the steps that end a sequence.
        config: the size limits of the scan.
    """
    (_, shift, contraction, _), rotation = filter_output
    n, dtype = contraction.shape[1], contraction.dtype
    # Given the next ζ, (ξ, η) is N(gain @ ζ, conditional_covariance).
    gain = jnp.where(is_last[:, None, None], 0, rotation.mT)  # (steps, 2 n, n)
    projection = jnp.eye(2 * n, dtype=dtype)[None] - product(gain, gain.mT)
    conditional_covariance = to_covariance(projection)

    noise_covariance = transform_covariance(contraction, conditional_covariance[:, :n, :n])
    noise = Moments(shift[..., 0], noise_covariance)
    kernels = _BackwardKernel(product(contraction, gain[:, :n]), noise)
    zero = Moments(jnp.zeros(n, dtype), jnp.zeros((n, n), dtype))

    def smoother_step(later: Moments, kernel: _BackwardKernel) -> tuple[Moments, Moments]:
        return _apply_kernel(later, kernel), later

    def compose_kernels(
        later: _BackwardKernel, kernel: _BackwardKernel
    ) -> tuple[_BackwardKernel, None]:
        matrix = product(kernel.matrix, later.matrix)
        return _BackwardKernel(matrix, _apply_kernel(later.noise, kernel)), None

    def summarize_chunk(chunk: _BackwardKernel) -> _BackwardKernel:
        identity = _BackwardKernel(jnp.eye(n, dtype=dtype), zero)
        return jax.lax.scan(compose_kernels, identity, chunk, reverse=True)[0]

    later = scan_in_chunks(  # the moments of the next ζ, at each step
        smoother_step,
        zero,
        kernels,
        summarize_chunk,
        _apply_kernel,
        n**3 // 2,
        config,
        reverse=True,
    )
    return Moments(
        apply_matrix(gain, later.mean),
        conditional_covariance + transform_covariance(gain, later.covariance),
    )


def _apply_kernel(later: Moments, kernel: _BackwardKernel) -> Moments:
    return Moments(
        kernel.noise.mean + apply_matrix(kernel.matrix, later.mean),
        kernel.noise.covariance + transform_covariance(kernel.matrix, later.covariance),
    )
