"""A hidden Markov model with emissions from any families."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core import linalg
from jaxem.core.data import Data
from jaxem.core.domains import SparseSimplexDomain
from jaxem.core.groups import find_group_starts, first_rows, last_rows
from jaxem.core.logarithms import safe_log
from jaxem.core.params import Params, make_params_type
from jaxem.core.scans import follow_pointers
from jaxem.families.numerics import safe_divide
from jaxem.models.chains import scan_chain
from jaxem.models.composite import CompositeStatistics, Membership
from jaxem.models.searchable_composite import SearchableComposite
from jaxem.models.semirings import (
    LogSemiring,
    MaxPlusSemiring,
    ProbabilitySemiring,
    Semiring,
    compute_log_scale,
)

_OCCUPANCY_DOUBLINGS = 30  # `compute_occupancy` sums over 2**30 steps


class ForwardPass(NamedTuple):
    """The results of the forward recursion. The first two are in its semiring, scaled by step.

    Attributes:
        emissions: (k, steps) p(x_t | z_t), times `initial` at the first step of a sequence.
        alpha: (k, steps) p(z_t, x_t | earlier steps).
        log_density: (steps,) log p(x_t | earlier steps).
        latent: the latent results of the families.
    """

    emissions: Array
    alpha: Array
    log_density: Array
    latent: object


class HiddenMarkov(SearchableComposite):
    """A hidden Markov model: each step x_t comes from one of k latent states z_t.

        z_1 ~ Categorical(initial)
        z_t | z_(t-1) = i ~ Categorical(transition[i])
        x_t | z_t = j ~ f_j(x; theta_j)

    EM for this model is the Baum-Welch algorithm. See Rabiner (1989), "A tutorial on hidden Markov
    models and selected applications in speech recognition", Proceedings of the IEEE 77(2).

    Rows are steps. ``Data(groups=...)`` or `Data.from_sequences` holds several sequences, and
    ``Data(labels=...)`` gives the states that are known.

    Args:
        family: the family of all emissions, or a list with one family for each state.
        k: the number of states. Omit it if `family` is a list.

    Parameter fields:
        initial: (k,) probabilities of the first state.
        transition: (k, k), where [i, j] is the probability that state j follows state i.
        The families' fields, which are named and shaped as in a `Mixture`.
    """

    proportion_fields = ("initial", "transition")
    unit = "sequence"
    restarts = 6  # states can differ in more ways than components
    _is_fast_variant = False

    # EM. The M step and Q are those of `Composite`.

    def run_forward(self, params: Params, data: Data, semiring: Semiring) -> ForwardPass:
        """Run the forward recursion in `semiring`."""
        log_densities, latent = self.compute_component_densities(params, data)  # (k, steps)
        is_first = first_rows(data)
        log_densities += jnp.where(is_first[None], safe_log(params.initial)[:, None], 0)
        log_densities = jnp.where(data.weights[None] > 0, log_densities, 0)
        log_scale = compute_log_scale(log_densities)  # (steps,)
        emissions = semiring.from_log(log_densities - log_scale[None])
        alpha = scan_chain(semiring, params.transition, emissions, is_first, data.kernel_config)
        log_density = log_scale + semiring.to_log(semiring.sum_states(alpha))
        return ForwardPass(emissions, alpha, log_density, latent)

    def run_backward(
        self, params: Params, data: Data, semiring: Semiring, forward: ForwardPass
    ) -> tuple[Array, Array | bool]:
        """Run the backward recursion in `semiring`.

        Returns:
            The (k, steps) beta, scaled so that alpha · beta is p(z_t | all steps), and whether
            underflow was negligible at each step.
        """
        is_last, config = last_rows(data), data.kernel_config
        backward = scan_chain(
            semiring, params.transition.T, forward.emissions, is_last, config, reverse=True
        )
        total = semiring.sum_states(semiring.multiply(forward.alpha, backward))  # (steps,)
        return semiring.divide(backward, total[None]), semiring.is_accurate(backward)

    def e_step(self, params: Params, data: Data) -> tuple[CompositeStatistics, Array]:
        semiring = ProbabilitySemiring() if self._is_fast_variant else LogSemiring()
        emissions, alpha, log_density, latent = forward = self.run_forward(params, data, semiring)
        beta, is_accurate = self.run_backward(params, data, semiring, forward)

        responsibilities = semiring.to_probabilities(semiring.multiply(alpha, beta))
        weights = responsibilities * data.weights[None]  # (k, steps)

        # p(z_t = i, z_(t+1) = j | all steps) = source[i, t] · transition[i, j] · target[j, t + 1]
        source = semiring.divide(alpha, semiring.sum_states(alpha)[None])
        target = semiring.multiply(emissions, beta)
        pair_weights = jnp.where(last_rows(data), 0, data.weights)[:-1]  # (steps - 1,)
        transition_counts = semiring.count_transitions(  # (k, k)
            source[:, :-1], params.transition, target[:, 1:], pair_weights
        )

        component_stats = self.compute_component_statistics(params, data, weights, latent)
        initial_counts = weights @ first_rows(data).astype(weights.dtype)  # (k,)
        stats = CompositeStatistics([initial_counts, transition_counts], component_stats)
        return stats, jnp.where(is_accurate, data.weights * log_density, jnp.nan).sum()

    def quick(self, n_columns: int, k: int = 1) -> Self:
        """Use scaled probabilities. The log-likelihood is NaN if they underflow."""
        return (super().quick(n_columns) or self).replace(_is_fast_variant=True)

    def init(self, key: Array, data: Data) -> Params:
        """Start from a mixture's components, and the transitions of their responsibilities."""
        _, components = self.components.make_start(key, data, is_first_start=True)
        log_densities, _ = self.components.infer(components, data)
        responsibilities = jnp.nan_to_num(jax.nn.softmax(log_densities, axis=0))  # (k, steps)
        transition = _count_transitions(responsibilities, data)
        return self.make_params(self._smooth_proportions(transition), components)

    def restart(self, key: Array, data: Data) -> Params:
        """Start from persistent states, which can then differ in more than their means."""
        _, components = self.components.make_start(key, data, is_first_start=False)
        return self.make_params(self._smooth_proportions(jnp.eye(self.k)), components)

    def estimate_proportions(self, data: Data, groups: Array, index: Array | int) -> list[Array]:
        """Blend the groups' transitions with a persistence that varies with `index`."""
        transition = _count_transitions(safe_divide(groups, groups.sum(0, keepdims=True), 0), data)
        persistence = jnp.array([0, 1, 0.5, 0, 1], transition.dtype)[index % 5]
        return self._smooth_proportions(transition + persistence * (jnp.eye(self.k) - transition))

    def complete_start(
        self, start: Params, data: Data, insert_given: Callable[[Params], Params]
    ) -> Params:
        """Number the states in the order of their times, as a left-to-right chain needs."""
        if data.labels is None:
            log_densities, _ = self.compute_component_densities(start, data)
            groups = jnp.nan_to_num(jax.nn.softmax(log_densities, axis=0)) * data.weights[None]
            start = self.relabel(start, jnp.argsort(groups @ self.get_times(data) / groups.sum(1)))
        return super().complete_start(start, data, insert_given)

    def _smooth_proportions(self, transition: Array) -> list[Array]:
        return [jnp.full(self.k, 1 / self.k), 0.8 * transition + 0.2 / self.k]

    # Using a fit

    def log_density(self, params: Params, data: Data) -> Array:
        return self.run_forward(params, data, LogSemiring()).log_density

    def posterior(self, params: Params, data: Data) -> Membership:
        return self.make_membership(params, data, self.compute_responsibilities(params, data))

    def filtered_posterior(self, params: Params, data: Data) -> Membership:
        alpha = self.run_forward(params, data, LogSemiring()).alpha
        return self.make_membership(params, data, jax.nn.softmax(alpha, axis=0))

    def predict(self, params: Params, data: Data) -> Array:
        """Return the Viterbi path, or -1 throughout a sequence whose probability is 0."""
        alpha = self.run_forward(params, data, MaxPlusSemiring()).alpha
        path = self._backtrack_path(params, data, alpha)
        return jnp.where(path < self.k, path, -1)

    def sample(self, key: Array, params: Params, n: int, **arrays: Array) -> Array:
        state_key, row_key = jax.random.split(key)
        uniforms = jax.random.uniform(state_key, (n, 1, 1))
        is_first = find_group_starts(arrays.get("groups"), n)
        probabilities = jnp.where(  # (steps, previous state, state)
            is_first[:, None, None], params.initial[None, None], params.transition[None]
        )
        cumulative = jnp.cumsum(probabilities, -1)
        states = follow_pointers((cumulative <= uniforms * cumulative[..., -1:]).sum(-1))
        return self.sample_components(row_key, params, states, arrays)

    # The latent process

    def draw_labels(self, key: Array, params: Params, data: Data) -> Array:
        """Use forward filtering and backward sampling, with the Gumbel-max trick at each step."""
        alpha = self.run_forward(params, data, LogSemiring()).alpha
        path = self._backtrack_path(params, data, alpha + jax.random.gumbel(key, alpha.shape))
        return jnp.minimum(path, self.k - 1)

    def _backtrack_path(self, params: Params, data: Data, scores: Array) -> Array:
        """Return the (steps,) states that maximize the log `scores`, each given its successor.

        A sequence that has no finite score at its last step is in the extra state k throughout.
        """
        is_last, log_transition = last_rows(data), safe_log(params.transition)[..., None]
        pointers = (scores[:, None] + log_transition).argmax(0)  # (next state, steps)
        pointers = jnp.vstack([pointers, jnp.full_like(pointers[:1], self.k)])
        last_states = jnp.where(jnp.isfinite(scores.max(0)), scores.argmax(0), self.k)
        pointers = jnp.where(is_last[None], last_states[None], pointers)
        return follow_pointers(pointers.T, data.kernel_config, reverse=True)

    def compute_responsibilities(self, params: Params, data: Data) -> Array:
        forward = self.run_forward(params, data, LogSemiring())
        beta, _ = self.run_backward(params, data, LogSemiring(), forward)
        return jax.nn.softmax(forward.alpha + beta, axis=0)

    def get_times(self, data: Data) -> Array:
        steps = jnp.arange(len(data.weights), dtype=data.weights.dtype)
        first_steps = jax.lax.cummax(jnp.where(first_rows(data), steps, 0))
        last_steps = jax.lax.cummin(jnp.where(last_rows(data), steps, jnp.inf), reverse=True)
        return safe_divide(steps - first_steps, last_steps - first_steps, 0)

    def compute_entry_probabilities(self, params: Params) -> Array:
        return jnp.maximum(params.initial, (params.transition * (1 - jnp.eye(self.k))).max(0))

    def compute_occupancy(self, params: Params, n_observations: Array) -> Array:
        """The sequence is assumed to end after each step with probability 1 / `n_observations`."""

        def double_horizon(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            visits, power = state
            return visits + linalg.dot(visits, power), linalg.product(power, power)

        discounted = params.transition * (1 - 1 / jnp.maximum(n_observations, 2))
        initial_state = params.initial, discounted
        visits, _ = jax.lax.fori_loop(0, _OCCUPANCY_DOUBLINGS, double_horizon, initial_state)
        return visits / visits.sum()

    # This is defined last, because it shadows the class `Params` in the annotations after it.
    @property
    def Params(self) -> type[Params]:
        domains = super().Params.domains | {"transition": SparseSimplexDomain()}
        return make_params_type(*domains.items())


def _count_transitions(responsibilities: Array, data: Data) -> Array:
    """Return the (k, k) transition frequencies, as if successive steps were independent."""
    pair_weights = jnp.where(first_rows(data), 0, data.weights)[None, 1:]
    counts = (responsibilities[:, :-1] * pair_weights) @ responsibilities[:, 1:].T
    return safe_divide(counts, counts.sum(1, keepdims=True), 1 / len(counts))
