"""Linear mappings from a parent model's embeddings to those of a model that replaces it.

A bundle stores one mapping for each ancestor. A rebuild applies it to the entries that have no
image to embed again.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.linear_algebra import l2_normalize

FORMER_DEFAULT_FINGERPRINTS = {
    "bf6750ce6bf6614deb73c23fdfe9dd10": "0.1.0",
    "3aa0caca82b00ad645df94fb2f4436ed": "0.2.0",
    "075229f6d353c730c2c3afaca53d9296": "0.3.0",
    "12b1e40e0a746d4416fbcf2e35e432aa": "0.4.0 and 0.5.0",
}
"""The releases in which each model was the default. Their galleries rebuild without `--model`."""
_RELATIVE_PENALTIES = np.logspace(-2, 2, 17)
"""Ridge penalties to try, as multiples of the mean eigenvalue of the parent's Gram matrix."""


def fit_embedding_mapping(parent_embeddings: ArrayLike, new_embeddings: ArrayLike) -> np.ndarray:
    """Return the (P, D) ridge regression from (N, P) to (N, D) embeddings of the same crops.

    Generalised cross-validation chooses the penalty. If P equals D, it also chooses whether to
    shrink towards zero or towards the identity, which suits a fine-tuned model. A crop with a row
    of zeros in either array is ignored.
    """
    inputs, targets = (
        np.asarray(array, np.float64) for array in (parent_embeddings, new_embeddings)
    )
    if inputs.ndim != 2 or targets.ndim != 2 or len(inputs) != len(targets):
        raise CdpmError(
            f"parent_embeddings has shape {inputs.shape} and new_embeddings {targets.shape}. "
            "Pass (N, P) and (N, D) embeddings of the same N crops."
        )
    valid_mask = inputs.any(1) & targets.any(1)
    inputs, targets = inputs[valid_mask], targets[valid_mask]
    if len(inputs) < 2 or not (np.isfinite(inputs).all() and np.isfinite(targets).all()):
        raise CdpmError(
            f"parent_embeddings and new_embeddings have {len(inputs)} non-zero rows in common. "
            "Pass at least 2, with finite values only."
        )
    eigenvalues, eigenvectors = np.linalg.eigh(inputs.T @ inputs)
    denominators = eigenvalues + eigenvalues.mean() * _RELATIVE_PENALTIES[:, None]
    residual_dof = len(inputs) - (eigenvalues / denominators).sum(1)

    def fit_with_prior(prior: np.ndarray) -> tuple[float, np.ndarray]:
        residuals = targets - inputs @ prior
        projections = eigenvectors.T @ (inputs.T @ residuals)
        explained_variation = (2 / denominators - eigenvalues / denominators**2) @ (
            projections**2
        ).sum(1)
        errors = ((residuals**2).sum() - explained_variation) / residual_dof**2
        weights = eigenvectors @ (projections / denominators[errors.argmin(), :, None])
        return errors.min(), prior + weights

    shape = inputs.shape[1], targets.shape[1]
    priors = [np.zeros(shape), *([np.eye(*shape)] if shape[0] == shape[1] else [])]
    return min(map(fit_with_prior, priors), key=lambda fit: fit[0])[1].astype(np.float32)


def map_embeddings(embeddings: ArrayLike, mapping: np.ndarray) -> np.ndarray:
    """Return (N, D) unit rows for (N, P) `embeddings`. A row of zeros stays zero."""
    return l2_normalize(np.asarray(embeddings, np.float32) @ mapping.astype(np.float32, copy=False))


def chain_mappings(
    parent_fingerprint: str, mapping: np.ndarray, parent_mappings: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the mappings to store in a new bundle: from its parent and the parent's ancestors."""
    ancestor_mappings = {
        fingerprint: to_parent.astype(np.float32) @ mapping
        for fingerprint, to_parent in parent_mappings.items()
    }
    return ancestor_mappings | {parent_fingerprint: mapping}
