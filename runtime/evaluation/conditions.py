"""Simulated camera conditions under which different people score higher than in color."""

from collections.abc import Callable, Sequence
from itertools import batched

import numpy as np
from PIL import Image, ImageFilter
from tqdm import tqdm

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.evaluation.samples import Sample
from cdpm.runtime.preprocess.images import load_image

Degradation = Callable[[Image.Image, np.random.Generator], Image.Image]
CHUNK_SIZE = 64


def convert_to_grayscale(image: Image.Image, generator: np.random.Generator) -> Image.Image:
    return image.convert("L")


def simulate_night(
    image: Image.Image,
    generator: np.random.Generator,
    gain: float = 0.5,
    noise_std: float = 5.0,
    blur_radius: float = 0.7,
) -> Image.Image:
    """Return a dark, blurred and noisy grayscale `image`. `blur_radius` is for 128 pixel rows."""
    gray_image = image.convert("L").filter(
        ImageFilter.GaussianBlur(blur_radius * image.height / 128)
    )
    pixel_values = gain * np.asarray(gray_image) + generator.normal(
        0, noise_std, (image.height, image.width)
    )
    return Image.fromarray(pixel_values.clip(0, 255).astype(np.uint8))


CONDITIONS: dict[str, Degradation] = {"grayscale": convert_to_grayscale, "night": simulate_night}
"""In order of severity."""


def embed_degraded(
    embedder: Embedder, samples: Sequence[Sample], degrade: Degradation
) -> np.ndarray:
    """Return (N, D) embeddings of the samples' images after `degrade`."""
    generator = np.random.default_rng(0)
    embeddings = np.empty((len(samples), embedder.dim), np.float32)
    views = [sample.camera if embedder.views else None for sample in samples]
    with tqdm(None, "embedding", len(samples), leave=False, unit=" crops", delay=1) as progress:
        for view in dict.fromkeys(views):
            for indices in batched((i for i, v in enumerate(views) if v == view), CHUNK_SIZE):
                images = [degrade(_open_rgb(samples[index]), generator) for index in indices]
                embeddings[list(indices)] = embedder.embed(images, view=view)
                progress.update(len(indices))
    return embeddings


def _open_rgb(sample: Sample) -> Image.Image:
    return Image.fromarray(load_image(sample.path)[0])
