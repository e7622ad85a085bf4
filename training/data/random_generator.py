"""Seeded random tensors. No method synchronises with a GPU, so batches are queued ahead."""

import numpy as np
import torch
from torch import Tensor, nn


def copy_to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory, which an asynchronous transfer requires."""
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def derive_seed(*keys: int) -> int:
    """Hash non-negative integers of any size into a seed.

    PyTorch rejects a seed above 64 bits, and its CPU generator uses only the low 32 bits.
    """
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0])


class RandomGenerator:
    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(seed)
        self._host_generator = np.random.default_rng(seed)

    def draw_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self._generator)

    def draw_bernoulli(self, probability: float, *shape: int) -> Tensor:
        return self.draw_uniform(0, 1, *shape) < probability

    def draw_indices(self, probability: float, crop_count: int) -> Tensor:
        """Select each index with `probability`, on the host, so that the length needs no sync."""
        is_selected = self._host_generator.random(crop_count) < probability
        return copy_to_device(np.flatnonzero(is_selected), self.device)

    def draw_smooth_noise(
        self, crop_count: int, grid_size: tuple[int, int], output_size: tuple[int, int]
    ) -> Tensor:
        """Return (crop_count, 1, *size) noise in [-1, 1], interpolated from `grid_size` values."""
        noise = self.draw_uniform(-1, 1, crop_count, 1, *grid_size)
        return nn.functional.interpolate(noise, size=output_size, mode="bilinear")
