"""Changes of the basis of a state-space model's state, which leave the likelihood unchanged."""

from itertools import permutations
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.linalg import diagonal, invert, product, root_of, whitener
from jaxem.core.params import Params
from jaxem.families.procrustes import solve_procrustes
from jaxem.models.square_root_form import transform_covariance

ParamsT = TypeVar("ParamsT", bound=Params)

_MAX_PERMUTED_STATES = 4  # all n! permutations are tried
_TOLERANCE = 1e-10  # of a fixed entry, relative to the largest entry of its field


class BasisChange(NamedTuple):
    """The new state is ``matrix @ x``, and `inverse` is the inverse of that (n, n) matrix."""

    matrix: Array
    inverse: Array

    def apply(self, params: ParamsT) -> ParamsT:
        m, v, a, q, c, _ = params.as_dict().values()
        v, q = (transform_covariance(self.matrix, x) for x in (v, q))
        return params.replace(
            initial_mean=self.matrix @ m,
            initial_covariance=(v + v.T) / 2,
            transition_matrix=self.matrix @ a @ self.inverse,
            transition_covariance=(q + q.T) / 2,
            observation_matrix=c @ self.inverse,
        )


def find_basis_change(params: Params, reference: Params, fixed: Params) -> BasisChange:
    """Return the change that best matches the observability matrix of `reference`.

    The candidates are the best linear map, the best rotation, and the best signs and scales for
    each permutation of the states. Those that would change a `fixed` entry are rejected.
    """
    noise = transform_covariance(reference.observation_matrix, reference.transition_covariance)
    scales = jnp.sqrt(diagonal(noise + reference.observation_covariance))
    actual, expected = (_compute_observability(x, scales) for x in (params, reference))
    cross, gram = actual.T @ expected, actual.T @ actual
    n, identity = len(gram), jnp.eye(len(gram), dtype=gram.dtype)

    # States that a fixed nonzero entry links must share their sign and scale. The last index stands
    # for the observations and the constant, whose sign cannot change.
    m, v, a, q, c, _ = (
        jax.tree.map(lambda x, mask: mask & (x != 0), params, fixed).as_dict().values()
    )
    links = jnp.pad(v | a | q, (0, 1)).at[n, :n].set(m | c.any(0))
    groups = _find_connected_pairs(links).astype(gram.dtype)
    is_anchored, groups = groups[n, :n] > 0, groups[:n, :n]

    def scale_states(permutation: Array) -> BasisChange:
        factors = groups @ diagonal(permutation.T @ cross)
        factors /= groups @ diagonal(permutation.T @ gram @ permutation)
        factors = jnp.where(is_anchored | (factors == 0), 1, factors)
        factors = jnp.stack([jnp.sign(factors), factors])  # (2, n)
        return BasisChange(
            permutation.T[None] / factors[..., None], permutation[None] * factors[:, None]
        )

    orders = np.array(list(permutations(range(n))) if n <= _MAX_PERMUTED_STATES else [range(n)])
    scalings = jax.vmap(scale_states)(identity[orders])

    # A rotation preserves one covariance, and mixes the states that have no other fixed entry.
    covariance = jnp.where(
        fixed.initial_covariance.all(), params.initial_covariance, params.transition_covariance
    )
    to_white, from_white = whitener(covariance), root_of(covariance)
    is_free = ~(fixed.initial_mean | fixed.observation_matrix.any(0))
    is_free &= ~(fixed.transition_matrix | fixed.transition_matrix.T).any(0)
    white_cross = from_white.T @ cross @ from_white
    sign_terms = jnp.where(is_anchored, abs(white_cross).max(), groups @ diagonal(white_cross))
    rotation = solve_procrustes(
        jnp.where(is_free[:, None] & is_free[None], white_cross, jnp.diag(sign_terms))
    )
    linear_map = invert(gram)[0] @ cross
    candidates = [
        BasisChange(identity, identity),
        BasisChange(from_white @ rotation.T @ to_white, from_white @ rotation @ to_white),
        BasisChange(_invert_square_matrix(linear_map), linear_map),
        scalings,
    ]
    changes = jax.tree.map(
        lambda *x: jnp.concatenate([y.reshape(-1, n, n) for y in x]), *candidates
    )

    def compute_cost(change: BasisChange) -> Array:
        def is_preserved(new: Array, old: Array, mask: Array) -> Array:
            return jnp.where(mask, abs(new - old), 0).max() <= _TOLERANCE * abs(old).max()

        checks = jax.tree.leaves(jax.tree.map(is_preserved, change.apply(params), params, fixed))
        checks.append(abs(change.matrix @ change.inverse - identity).max() < _TOLERANCE)
        cost = ((actual @ change.inverse - expected) ** 2).sum()
        return jnp.where(jnp.stack(checks).all() & jnp.isfinite(cost), cost, jnp.inf)

    best_index = jax.vmap(compute_cost)(changes).argmin()
    return BasisChange(changes.matrix[best_index], changes.inverse[best_index])


def _compute_observability(params: Params, scales: Array) -> Array:
    """Return the (n d, n) stack of C, C A, ..., C Aⁿ⁻¹, with C divided by the (d,) `scales`."""
    matrix, n = params.observation_matrix / scales[:, None], len(params.transition_matrix)
    _, blocks = jax.lax.scan(lambda x, _: (x @ params.transition_matrix, x), matrix, length=n)
    return blocks.reshape(-1, n)


def _find_connected_pairs(links: Array) -> Array:
    """Return the mask of the pairs of nodes that a path of undirected `links` connects."""
    is_connected = links | links.T | jnp.eye(len(links), dtype=bool)
    for _ in range(len(links).bit_length()):
        is_connected = (is_connected[:, :, None] & is_connected[None]).any(1)
    return is_connected


def _invert_square_matrix(matrix: Array) -> Array:
    """Invert by the normal equations. A Newton step restores the precision that they lose."""
    inverse = product(invert(matrix.T @ matrix)[0], matrix.T)
    return 2 * inverse - inverse @ matrix @ inverse
