"""Fakes and assertions that the gallery tests share."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

from cdpm import CdpmError
from cdpm.runtime.evaluation.decision_rule import ThresholdCalibration
from cdpm.runtime.preprocess.images import load_image

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"


def create_fake_embedder(dim=8, fingerprint="model-one"):
    """Return the attributes of an Embedder that a gallery reads."""
    return SimpleNamespace(identity=fingerprint, dim=dim)


def draw_embeddings(row_count, seed=0, dim=8):
    rows = np.random.default_rng(seed).normal(size=(row_count, dim)).astype(np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def save_thresholds(gallery, thresholds_by_size):
    gallery.save_calibration(ThresholdCalibration.from_thresholds(thresholds_by_size))


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in sorted(Path(directory).iterdir()))


def get_best_labels(gallery, queries, **filters):
    return [row[0].label if row else None for row in gallery.search(queries, 1, **filters)]


class PixelEmbedder:
    """A fast fake of Embedder, whose embedding is a crop's centred thumbnail."""

    views = ()

    def __init__(self, fingerprint="pixels", height=8):
        self.identity, self.dim, self._size = fingerprint, height * 12, (4, height)

    def embed(self, images, view=None, on_error=None):
        rows = np.zeros((len(images), self.dim), np.float32)
        for index, image in enumerate(images):
            try:
                pixels = load_image(image, "rgb" if isinstance(image, np.ndarray) else None)[0]
            except CdpmError as error:
                on_error(index, error)
                continue
            thumbnail = np.array(Image.fromarray(pixels).resize(self._size), np.float32).ravel()
            rows[index] = thumbnail - thumbnail.mean()
        return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-9)

    def embed_boxes(self, frame, boxes, color, view=None):
        return self.embed([frame[top:bottom, left:right] for left, top, right, bottom in boxes])


def save_crops(figures, directory, names):
    """Save one figure as `<name>.png` for each of the space-separated `names`."""
    for name, figure in zip(names.split(), figures, strict=False):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        figure.save(directory / f"{name}.png")
    return directory
