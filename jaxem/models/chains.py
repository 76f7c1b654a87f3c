"""The forward and backward recursions along a Markov chain, in any semiring."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.kernel_config import KernelConfig
from jaxem.core.scans import scan_in_chunks
from jaxem.models.semirings import Semiring


def scan_chain(
    semiring: Semiring,
    transition: Array,
    emissions: Array,
    resets: Array,
    config: KernelConfig,
    reverse: bool = False,
) -> Array:
    """Return the (k, steps) forward messages, or the backward messages if `reverse` is set.

    A forward message is each state's probability given the earlier steps, times the step's own
    emission. A backward message omits that emission.

    Args:
        semiring: the representation of `emissions` and of the result.
        transition: (k, k) probabilities. Pass the transpose with `reverse`.
        emissions: (k, steps) likelihoods of each step's observation.
        resets: a (steps,) mask of the steps at which the recursion enters a new sequence.
        config: the size limits of the scan.
        reverse: whether to run from the last step to the first.
    """
    k, ones = len(transition), jnp.full_like(transition[0], semiring.one)

    def advance_step(message: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        """`message` is (k,), or (k, k) with a column for each state before the chunk."""
        emission, is_reset = inputs
        is_vector = message.ndim == 1
        total = semiring.sum_states(message if is_vector else semiring.sum_states(message))
        predicted = semiring.divide(semiring.apply_transition(message, transition), total)
        predicted = jnp.where(is_reset, semiring.one, predicted)
        message = semiring.multiply(predicted, emission if is_vector else emission[:, None])
        return message, predicted if reverse else message

    def summarize_chunk(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        """Return the chunk's (k, k) transfer matrix, and whether it contains a reset."""
        identity = semiring.from_log(jnp.log(jnp.eye(k, dtype=ones.dtype)))
        return jax.lax.scan(advance_step, identity, chunk, reverse=reverse)[0], chunk[1].any()

    def apply_summary(message: Array, summary: tuple[Array, Array]) -> Array:
        transfer, has_reset = summary
        terms = semiring.multiply(transfer, jnp.where(has_reset, ones, message)[None])
        message = semiring.sum_states(terms.T)
        return semiring.divide(message, semiring.sum_states(message))

    inputs = emissions.T, resets
    messages = scan_in_chunks(
        advance_step, ones, inputs, summarize_chunk, apply_summary, k**3, config, reverse
    )
    return semiring.constrain_layout(messages.T)
