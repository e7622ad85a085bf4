"""What located parts gain on loose boxes, against even stripes through the same network."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cdpm.runtime.backends.registry import EngineOptions, open_fastest_engine
from cdpm.runtime.bundle import ModelArtifact
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.metrics import compute_scores
from cdpm.runtime.evaluation.samples import Dataset
from cdpm.runtime.preprocess.crops import ImageCrops
from cdpm.runtime.preprocess.images import load_image

MAX_MARGIN = 0.4
"""The largest margin above a person, and below, as a fraction of their height."""
FRAME_STEP = 5
BACKGROUND_COUNT = 8


def measure_center_errors(
    embedder: Embedder, frame_paths: Sequence[Path], tracks: np.ndarray
) -> dict[str, float]:
    """Loosen each box of the MOT rows `tracks` in its frame, and compare the parts' centers.

    An error is the mean distance from the center of the true stripe, over the box's height.
    """
    generator, crops, spans = np.random.default_rng(0), [], []
    for frame_number in range(1, len(frame_paths) + 1, FRAME_STEP):
        frame = load_image(frame_paths[frame_number - 1])[0]
        for left, top, width, height in tracks[tracks[:, 0] == frame_number, 2:6].astype(int):
            top_margin, bottom_margin = (generator.uniform(0, MAX_MARGIN, 2) * height).astype(int)
            start, stop = max(0, top - top_margin), min(len(frame), top + height + bottom_margin)
            if min(left, top, frame.shape[1] - left - width, len(frame) - top - height) >= 0:
                crops.append(frame[start:stop, left : left + width].copy())
                spans.append(np.array([top - start, height]) / (stop - start))
    if not crops:
        raise CdpmError("--sequence has no labelled box that lies inside its frame.")
    located_centers = embedder.locate_parts(crops, color="rgb").mean(axis=2)
    stripe_centers = (np.arange(located_centers.shape[1]) + 0.5) / located_centers.shape[1]
    tops, heights = np.array(spans).T[..., None]
    true_centers = tops + heights * stripe_centers
    return {
        "box_count": len(crops),
        "located_center_error": float(np.abs(located_centers - true_centers).mean()),
        "stripes_center_error": float(np.abs(stripe_centers - true_centers).mean()),
    }


def measure_loose_queries(
    embedder: Embedder, model: ModelArtifact, dataset: Dataset, frame_paths: Sequence[Path]
) -> dict[str, float]:
    """Return the mAP with tight and with loose queries: as served, and with even stripes.

    A data set has no frames, so each query is pasted into a patch of one of `frame_paths`.
    """
    frame_step = max(1, len(frame_paths) // BACKGROUND_COUNT)
    backgrounds = [load_image(path)[0][::2, ::2] for path in frame_paths[::frame_step]]
    generator = np.random.default_rng(0)
    tight_crops = [load_image(sample.path)[0] for sample in dataset.query]
    loose_crops = [_paste_with_margins(crop, backgrounds, generator) for crop in tight_crops]

    def score_variant(name: str, embed: Callable[[Sequence[Any]], np.ndarray]) -> dict[str, float]:
        gallery = embed([sample.path for sample in dataset.gallery])
        tight_map, loose_map = (
            compute_scores(embed(crops), dataset.query, gallery, dataset.gallery).map
            for crops in (tight_crops, loose_crops)
        )
        return {
            f"{name}_tight_map": tight_map,
            f"{name}_loose_map": loose_map,
            f"{name}_ratio": loose_map / tight_map,
        }

    located_scores = score_variant("located", partial(embedder.embed, color="rgb"))
    if (selection := model.manifest.selection) is None or selection.whole_body:
        return located_scores
    windows = np.arange(selection.parts, dtype=np.int32) * selection.window
    with closing(open_fastest_engine(model, EngineOptions(layout="split"), None)) as runner:

        def embed_stripes(images: Sequence[Any]) -> np.ndarray:
            inputs = ImageCrops(images, "rgb"), np.tile(windows, (len(images), 1))
            return runner.run(*inputs)["vectors"]

        return located_scores | score_variant("stripes", embed_stripes)


def _paste_with_margins(
    crop: np.ndarray, backgrounds: list[np.ndarray], generator: np.random.Generator
) -> np.ndarray:
    background, (height, width) = backgrounds[generator.integers(len(backgrounds))], crop.shape[:2]
    top_margin, bottom_margin = (generator.uniform(0, MAX_MARGIN, 2) * height).astype(int)
    max_offsets = np.subtract(background.shape[:2], (top_margin + height + bottom_margin, width))
    if max_offsets.min() < 1:
        raise CdpmError(f"The frames of --sequence are too small for a {width}x{height} crop.")
    top, left = generator.integers(max_offsets)
    patch: np.ndarray = background[
        top : top + top_margin + height + bottom_margin, left : left + width
    ].copy()
    patch[top_margin : top_margin + height] = crop
    return patch
