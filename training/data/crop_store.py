"""The decoded crops of a training set."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import torch
from torch import Tensor
from tqdm import tqdm

from cdpm.runtime.preprocess.images import read_crop
from cdpm.training.data.random_generator import copy_to_device
from cdpm.training.data.training_set import Indices, TrainingSet
from cdpm.training.objectives.base import UnaugmentedBatch

INFERENCE_BATCH_SIZE = 32


class CropStore:
    """Caches all crops on the device or in host memory if they fit, or else decodes on demand."""

    def __init__(
        self, training_set: TrainingSet, input_size: tuple[int, int], device: torch.device
    ) -> None:
        self.training_set, self.size, self.device = training_set, input_size, device
        self._cache: Tensor | None = None
        byte_count = len(training_set.samples) * input_size[0] * input_size[1] * 3
        if byte_count < _get_cache_limit_bytes():
            self._cache = self._decode_crops(np.arange(len(training_set.samples)))
            if device.type == "cuda" and byte_count < torch.cuda.mem_get_info(device)[0] // 4:
                self._cache = self._cache.to(device)

    def get_crops(self, indices: Indices) -> Tensor:
        """Return (N, H, W, 3) uint8 crops on the device."""
        if self._cache is None:
            return copy_to_device(self._decode_crops(indices), self.device)
        return copy_to_device(self._cache[copy_to_device(indices, self._cache.device)], self.device)

    def iterate_batches(self, indices: Indices, description: str) -> Iterator[UnaugmentedBatch]:
        """Yield the crops at `indices` under a progress bar with this `description`."""
        labels, camera_indices = self.training_set.labels, self.training_set.camera_indices
        for start in tqdm(range(0, len(indices), INFERENCE_BATCH_SIZE), description, delay=1):
            batch_indices = indices[start : start + INFERENCE_BATCH_SIZE]
            yield UnaugmentedBatch(
                self.get_crops(batch_indices),
                copy_to_device(labels[batch_indices], self.device),
                copy_to_device(camera_indices[batch_indices], self.device),
            )

    def _decode_crops(self, indices: Indices) -> Tensor:
        crops = np.empty((len(indices), *self.size, 3), np.uint8)

        def decode_crop(position: int) -> None:
            path = self.training_set.samples[indices[position]].path
            crops[position] = read_crop(path, self.size)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoding_iterator = pool.map(decode_crop, range(len(indices)))
            list(tqdm(decoding_iterator, "decoding", len(indices), leave=False, delay=2))
        return torch.from_numpy(crops)


def _get_cache_limit_bytes() -> int:
    """Return half of the available memory, divided among this machine's training processes."""
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return int(psutil.virtual_memory().available) // (2 * process_count)


def resize_crops(crops: Tensor, input_size: tuple[int, int]) -> Tensor:
    """Resize (N, H, W, 3) `crops` for a network with another input `input_size`."""
    if crops.shape[1:3] == input_size:
        return crops
    is_reduced = input_size[0] < crops.shape[1] or input_size[1] < crops.shape[2]
    images = crops.permute(0, 3, 1, 2).float()
    images = torch.nn.functional.interpolate(
        images, input_size, mode="bilinear", antialias=is_reduced
    )
    return images.permute(0, 2, 3, 1)
