"""The base class of the networks."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from cdpm.runtime.selection import Selection
from cdpm.training.models.config import NetworkConfig


class Network(nn.Module, ABC):
    """A model without the layers that only its training objective needs."""

    pixel_mean: Tensor
    pixel_scale: Tensor
    config: NetworkConfig
    selection: Selection | None = None
    """Set by a network that has a vertical head."""
    views: tuple[str, ...] = ()
    """Set by a network that has separate weights for each camera."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        # Shape (W, 3): ONNX Runtime takes 15 times as long to broadcast shape (3,).
        mean, std = (255 * torch.tensor([x] * config.width) for x in (config.mean, config.std))
        self.register_buffer("pixel_mean", mean, persistent=False)
        self.register_buffer("pixel_scale", 1 / std, persistent=False)

    @abstractmethod
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """(N, H, W, 3) RGB images from 0 to 255, to L2-normalised (N, D) `vectors`.

        `raw_vectors` is the last layer's output, with a row for each row of `preprocess`.
        A vertical head adds (N, K, R) `scores` and `offsets`, and (N, K) `windows`.
        """

    @property
    @abstractmethod
    def stripes(self) -> list[tuple[float, float]]:
        """Each part's top and bottom in a tight crop, as fractions of its height."""

    @property
    @abstractmethod
    def segments(self) -> list[tuple[int, tuple[int, ...]]]:
        """The segments of an embedding, in order: each one's length, and its window indices."""

    @property
    @abstractmethod
    def grad_cam_layer(self) -> nn.Module:
        """The last layer whose (N, C, H, W) output spans the whole crop."""

    def select_view(self, view: str | None) -> "Network":
        """Return the network for one of `views`. `view` is None if there are none."""
        return self

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """(N, 3, H, W) floats from 0 to 255, to the first layer's input."""
        return ((pixels.movedim(1, 3) - self.pixel_mean) * self.pixel_scale).movedim(3, 1)

    def preprocess(self, images: Tensor) -> Tensor:
        """(N, H, W, 3) to the first layer's input. With `mirror`, a flipped copy follows each."""
        pixels = images.float()  # TensorRT accepts uint8 only as the input of a cast.
        if self.config.mirror:
            pixels = torch.stack([pixels, pixels.flip(2)], 1).flatten(0, 1)
        return self.normalize_pixels(pixels.movedim(3, 1))

    def repeat_for_mirrors(self, batch_tensor: Tensor) -> Tensor:
        """With `mirror`, repeat each crop's row for its mirror image."""
        return (
            torch.stack([batch_tensor, batch_tensor], 1).flatten(0, 1)
            if self.config.mirror
            else batch_tensor
        )

    def drop_mirrors(self, batch_tensor: Tensor) -> Tensor:
        """With `mirror`, keep the rows of the unflipped crops."""
        return batch_tensor[::2] if self.config.mirror else batch_tensor

    def sum_mirrors(self, batch_tensor: Tensor) -> Tensor:
        """With `mirror`, add each mirror image's row to its crop's."""
        return batch_tensor.unflatten(0, (-1, 2)).sum(1) if self.config.mirror else batch_tensor


def l2_normalize(embeddings: Tensor) -> Tensor:
    """Scale (N, D) rows to unit length in FP32. `functional.normalize` would export an Expand."""
    embeddings = embeddings.float()
    lengths: Tensor = torch.linalg.vector_norm(embeddings, dim=1, keepdim=True)
    return embeddings / lengths.clamp(min=1e-12)
