"""The generalized eigenproblem of the observed and complete information, for a stack of fits.

Matrices are (fits, P, P), and `on_boundary` is a (fits, P) mask of the coordinates that are held at
a bound. These small dense problems use NumPy's LAPACK; `jaxem.core.linalg` explains why not JAX's.
"""

from typing import NamedTuple

import numpy as np

EPS = np.finfo(float).eps


def restrict_to_face(matrix: np.ndarray, on_boundary: np.ndarray, fill_value: float) -> np.ndarray:
    """Replace the rows and columns `on_boundary` with those of `fill_value` times the identity."""
    is_replaced = on_boundary[:, :, None] | on_boundary[:, None, :]
    replacement = np.where(np.eye(on_boundary.shape[1]), fill_value, 0 * fill_value)
    return np.where(is_replaced, replacement, matrix)


def apply_matrix(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return ``matrix @ vector`` for each fit."""
    return (matrix @ vector[..., None])[..., 0]


def make_projector(
    directions: np.ndarray, complete: np.ndarray, on_boundary: np.ndarray
) -> np.ndarray:
    """Return the projector onto (fits, P, m) `directions`, orthogonal in the `complete` metric."""
    if not directions.shape[2]:
        return np.zeros_like(complete)
    directions = np.nan_to_num(np.where(on_boundary[..., None], 0, directions))
    duals = directions.mT @ np.nan_to_num(restrict_to_face(complete, on_boundary, 0))
    return directions @ np.linalg.pinv(duals @ directions, hermitian=True) @ duals


def cap_complete_information(
    complete: np.ndarray, observed: np.ndarray, on_boundary: np.ndarray, is_capped: np.ndarray
) -> np.ndarray:
    """Limit the eigenvalues of `complete` on the face to the largest diagonal entry of `observed`.

    The result is a metric that stays finite as a variance approaches 0. It differs from `complete`
    only for the fits in the (fits,) mask `is_capped`.
    """
    face = restrict_to_face(complete, on_boundary, 0)
    caps = np.where(on_boundary, 0, abs(np.linalg.diagonal(observed))).max(1)
    is_capped = is_capped & np.isfinite(face).all((1, 2)) & (caps > 0)
    values, basis = np.linalg.eigh(face[is_capped])
    metric = complete.copy()
    metric[is_capped] = basis * np.minimum(abs(values), caps[is_capped, None])[:, None] @ basis.mT
    return metric


class GeneralizedEigenResult(NamedTuple):
    """The directions that diagonalize both information matrices, from the slowest to the fastest.

    Attributes:
        observed_fractions: (fits, P) eigenvalues of I_c⁻¹ (I_c - I_m): 1 minus those of I_c⁻¹ I_m.
        vectors: (fits, P, P) eigenvectors in columns, each of unit complete information.
        is_free: (fits, P) false for the last columns, which represent the unidentified directions
            and then the coordinates on a boundary.
        rounding_error: (fits,) the rounding error of an eigenvalue. It is NaN if the information
            is not finite.
    """

    observed_fractions: np.ndarray
    vectors: np.ndarray
    is_free: np.ndarray
    rounding_error: np.ndarray

    @property
    def min_observed_fraction(self) -> np.ndarray:
        """The (fits,) observed fraction of the slowest direction, or 1 if no direction is free."""
        return np.where(self.is_free[:, 0], self.observed_fractions[:, 0], 1)

    def invert_complete_information(self) -> np.ndarray:
        """Return the inverse of I_c over the free directions."""
        return self._invert(np.ones(1))

    def invert_observed_information(self) -> np.ndarray:
        """Return the inverse of I_c - I_m over the free directions."""
        return self._invert(self.observed_fractions)

    def _invert(self, eigenvalues: np.ndarray) -> np.ndarray:
        reciprocals = np.where(self.is_free, 1 / eigenvalues, 0)
        return self.vectors * reciprocals[:, None, :] @ self.vectors.mT


def solve_generalized_eigenproblem(
    complete: np.ndarray, observed: np.ndarray, unidentified: np.ndarray, on_boundary: np.ndarray
) -> GeneralizedEigenResult:
    """Solve ``observed @ v = fraction * complete @ v`` on the face that `on_boundary` defines.

    `unidentified` holds the (fits, P, m) directions along which the likelihood is constant.
    """
    is_finite = np.isfinite(restrict_to_face(complete + observed, on_boundary, 0)).all((1, 2))
    is_excluded = on_boundary | ~is_finite[:, None]
    # The artificial fractions 2 (unidentified) and 3 (excluded) sort after every real one.
    complete = restrict_to_face(complete, is_excluded, 1)
    observed = restrict_to_face(observed, is_excluded, 3)
    observed = observed + 2 * complete @ make_projector(unidentified, complete, is_excluded)

    scale = np.sqrt(abs(np.linalg.diagonal(complete)))
    scale = np.where(scale > 0, scale, 1)
    values, basis = np.linalg.eigh(complete / scale[:, :, None] / scale[:, None, :])
    values = np.maximum(abs(values), EPS)  # away from a fixed point, Q need not be concave
    whitener = basis / scale[:, :, None] / np.sqrt(values)[:, None, :]
    fractions, rotation = np.linalg.eigh(whitener.mT @ observed @ whitener)

    free_count = (~is_excluded).sum(1, keepdims=True) - unidentified.shape[2]
    return GeneralizedEigenResult(
        observed_fractions=fractions,
        vectors=whitener @ rotation,
        is_free=np.arange(is_excluded.shape[1]) < free_count,
        rounding_error=np.where(is_finite, 64 * EPS / values.min(1), np.nan),
    )
