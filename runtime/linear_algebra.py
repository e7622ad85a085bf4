"""Operations on NumPy embeddings that several packages share."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def l2_normalize(embeddings: ArrayLike) -> NDArray[np.float32]:
    """Scale `embeddings` to unit length along the last axis. A row of zeros stays zero."""
    rows = np.asarray(embeddings, np.float32)
    return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(1e-12), np.float32)
