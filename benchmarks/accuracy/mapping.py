"""The accuracy of a gallery whose embeddings were mapped from a parent model."""

import numpy as np

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.metrics import Scores, compute_scores
from cdpm.runtime.evaluation.samples import Dataset, select_evenly_spaced_indices
from cdpm.runtime.evaluation.scoring import EmbeddingCache
from cdpm.runtime.gallery.mapping import fit_embedding_mapping, map_embeddings

MAX_FITTING_CROP_COUNT = 6000


def measure_mapping(
    parent: Embedder, embedder: Embedder, dataset: Dataset, mapping: np.ndarray | None
) -> dict[str, Scores]:
    """Score each state of an upgraded gallery. Without `mapping`, fit one on the training crops."""
    if not (dataset.query and dataset.gallery and (dataset.train or mapping is not None)):
        raise CdpmError("The data set needs query and gallery crops, and training crops to fit on.")
    embed_old, embed_new = EmbeddingCache(parent), EmbeddingCache(embedder)
    if mapping is None:
        indices = select_evenly_spaced_indices(len(dataset.train), MAX_FITTING_CROP_COUNT)
        samples = [dataset.train[index] for index in indices]
        mapping = fit_embedding_mapping(embed_old(samples), embed_new(samples))
    old_embeddings, new_embeddings = embed_old(dataset.gallery), embed_new(dataset.gallery)
    mapped_embeddings, is_odd = (
        map_embeddings(old_embeddings, mapping),
        np.arange(len(old_embeddings))[:, None] % 2,
    )
    galleries = {
        "before the upgrade": (embed_old, old_embeddings),
        "all mapped": (embed_new, mapped_embeddings),
        "half mapped, half embedded again": (
            embed_new,
            np.where(is_odd, mapped_embeddings, new_embeddings),
        ),
        "all embedded again": (embed_new, new_embeddings),
    }
    return {
        name: compute_scores(embed(dataset.query), dataset.query, embeddings, dataset.gallery)
        for name, (embed, embeddings) in galleries.items()
    }
