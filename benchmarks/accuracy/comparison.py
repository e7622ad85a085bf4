"""Accuracy and latency of several models, on the same crops and in one interleaved run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cdpm.benchmarks.speed.timing import Timing, time_interleaved
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.evaluation.leakage import remove_leakage
from cdpm.runtime.evaluation.metrics import Scores
from cdpm.runtime.evaluation.samples import Dataset, select_evenly_spaced_indices
from cdpm.runtime.evaluation.scoring import EmbeddingCache, score_dataset
from cdpm.runtime.preprocess.images import load_image

BATCH_SIZE = 16


@dataclass(frozen=True)
class ModelComparison:
    scores: list[Scores]
    """One for each split."""
    single_crop: Timing
    batch: Timing
    """Of one call with `BATCH_SIZE` crops."""


def compare_models(
    embedders: Sequence[Embedder], datasets: Sequence[Dataset], seconds: float
) -> list[ModelComparison]:
    """Score each model on each split in `datasets`, and time each call for about `seconds`.

    A person whom any of the models was trained on is left out for all of them.
    """
    datasets = [remove_leakage(dataset, embedders) for dataset in datasets]
    caches = list(map(EmbeddingCache, embedders))
    scores = [[score_dataset([cache], dataset) for dataset in datasets] for cache in caches]
    # A crop with no content may skip the network, so it must not be timed.
    gallery = datasets[0].gallery
    indices = np.flatnonzero(caches[0](gallery).any(axis=1))
    indices = np.resize(indices[select_evenly_spaced_indices(len(indices), BATCH_SIZE)], BATCH_SIZE)
    crops = [load_image(gallery[index].path)[0] for index in indices]
    calls = {
        (index, crop_count): partial(
            embedder.embed, crops[:crop_count], color="rgb", view=next(iter(embedder.views), None)
        )
        for index, embedder in enumerate(embedders)
        for crop_count in (1, BATCH_SIZE)
    }
    timings = time_interleaved(calls, seconds)
    return [
        ModelComparison(model_scores, timings[index, 1], timings[index, BATCH_SIZE])
        for index, model_scores in enumerate(scores)
    ]
