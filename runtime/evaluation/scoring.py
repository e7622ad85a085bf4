"""Scoring models on a data set, as they are served."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.leakage import remove_leakage
from cdpm.runtime.evaluation.metrics import Protocol, Scores, compute_scores, score_rankings
from cdpm.runtime.evaluation.reranking import rerank_similarities
from cdpm.runtime.evaluation.samples import Dataset, Sample
from cdpm.runtime.file_embedding import embed_files
from cdpm.runtime.linear_algebra import l2_normalize

log = logging.getLogger("cdpm")


class EmbeddingCache:
    """A model's embeddings of samples. Each file is embedded once, however many splits have it."""

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self._embeddings: dict[Path, np.ndarray] = {}

    def __call__(self, samples: Sequence[Sample]) -> np.ndarray:
        missing_paths = defaultdict(list)
        for sample in dict.fromkeys(samples):
            if sample.path not in self._embeddings:
                missing_paths[sample.camera if self.embedder.views else None].append(sample.path)
        for view, paths in missing_paths.items():
            for chunk, embeddings in embed_files(self.embedder, paths, view):
                self._embeddings.update(zip(chunk, embeddings, strict=True))
        return np.stack([self._embeddings[sample.path] for sample in samples])


def evaluate(
    models: Sequence[EmbeddingCache],
    dataset: Dataset,
    multi_query: bool = False,
    rerank: bool = False,
) -> Scores:
    """Remove what would inflate the score from `dataset`, then call `score_dataset`."""
    dataset = remove_leakage(dataset, [model.embedder for model in models])
    return score_dataset(models, dataset, multi_query, rerank)


def score_dataset(
    models: Sequence[EmbeddingCache],
    dataset: Dataset,
    multi_query: bool = False,
    rerank: bool = False,
) -> Scores:
    """Score the fusion of `models`, which ranks by the sum of their cosines."""
    query, gallery = dataset.query, dataset.gallery
    person_count = len({sample.person for sample in gallery})
    if not query or person_count < 2:
        raise CdpmError(
            f"The data set has {len(query)} queries, and {person_count} people in its gallery. "
            "Evaluation requires at least 1 query and 2 people."
        )
    if Protocol.select(query, gallery) is Protocol.CROSS_CAMERA and (
        paths_without_camera := [sample.path for sample in query if not sample.camera]
    ):
        log.warning(
            "Excluding %d queries with no camera, such as %s.",
            len(paths_without_camera),
            paths_without_camera[0],
        )
    query_embeddings = _fuse_embeddings(
        [_pool_queries(model, dataset) if multi_query else model(query) for model in models]
    )
    gallery_embeddings = _fuse_embeddings([model(gallery) for model in models])
    if not dataset.is_public:
        query, query_embeddings = drop_empty_crops(query, query_embeddings)
        gallery, gallery_embeddings = drop_empty_crops(gallery, gallery_embeddings)
    if not rerank:
        return compute_scores(query_embeddings, query, gallery_embeddings, gallery)
    # A file that is both a query and a gallery crop must be one node of the neighbor graph.
    node_indices = {sample: index for index, sample in enumerate(gallery)}
    is_new = np.array([multi_query or sample not in node_indices for sample in query])
    query_indices = np.where(
        is_new, len(gallery) + is_new.cumsum() - 1, [node_indices.get(s, 0) for s in query]
    )
    embeddings = np.concatenate([gallery_embeddings, query_embeddings[is_new]])
    similarities = rerank_similarities(embeddings, query_indices, np.arange(len(gallery)))
    return score_rankings(similarities, query, gallery)


def drop_empty_crops(
    samples: Sequence[Sample], embeddings: np.ndarray
) -> tuple[list[Sample], np.ndarray]:
    """Remove the samples whose embedding is zero, as that of a crop with no content is."""
    has_content = embeddings.any(axis=1)
    if has_content.all():
        return list(samples), embeddings
    example_path = samples[int(has_content.argmin())].path
    if not has_content.any():
        raise CdpmError(
            f"No crop has any content; {example_path} has a uniform color or is too narrow."
        )
    log.warning(
        "Excluding %d crops with no content, such as %s.", (~has_content).sum(), example_path
    )
    return list(compress(samples, has_content)), embeddings[has_content]


def _fuse_embeddings(embeddings: list[np.ndarray]) -> np.ndarray:
    """Return unit rows whose dot products are the mean of each model's."""
    return embeddings[0] if len(embeddings) == 1 else np.hstack(embeddings) / len(embeddings) ** 0.5


def _pool_queries(model: EmbeddingCache, dataset: Dataset) -> np.ndarray:
    """Return Market's multiple query: the mean of all crops of each query's person and camera."""
    if not dataset.multi_query:
        raise CdpmError("--multi-query requires Market-1501's gt_bbox directory, which is missing.")
    tracks = defaultdict(list)
    for sample in dataset.multi_query:
        tracks[sample.person, sample.camera].append(sample)
    groups = [tracks[sample.person, sample.camera] or [sample] for sample in dataset.query]
    model([sample for group in groups for sample in group])
    return l2_normalize([model(group).mean(axis=0) for group in groups])
