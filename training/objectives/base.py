"""The interface between the training loop and an objective."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from cdpm.training.models.network import Network
from cdpm.training.recipe import Stage


@dataclass
class Batch:
    images: Tensor
    """(N, 3, H, W) RGB floats in [0, 255]."""
    labels: Tensor
    """(N,) class indices. With `band_labels`, they only distinguish this batch's identities."""
    camera_indices: Tensor
    """(N,) indices into the sorted camera names."""
    boundaries: Tensor
    """(N, 2): U and V, the person's top and bottom as fractions of the height."""
    has_boundaries: Tensor
    """(N,) bool: the crop's boundaries train the vertical head."""
    band_labels: Tensor | None = None
    """For spliced crops, (N, B): the class in each band of the span that the parts divide."""
    class_mask: Tensor | None = None
    """With several data sets, (N, C) bool: the classes of the crop's own set, if it is labelled."""
    pair_mask: Tensor | None = None
    """With several data sets, (N, N) bool: both crops are of the same labelled set."""
    stage_fraction: Tensor | None = None
    """The completed fraction of the stage: a tensor, so that a CUDA graph can read it."""
    teacher_embeddings: Tensor | None = None
    """(N, D) unit rows, which replace the labels."""
    teacher_queue: Tensor | None = None
    """(Q, D): the teacher's embeddings of this batch and of earlier ones."""
    queue_indices: Tensor | None = None
    """(N,): this batch's rows in `teacher_queue`."""


class UnaugmentedBatch(NamedTuple):
    images: Tensor
    """(N, H, W, 3) uint8."""
    labels: Tensor
    camera_indices: Tensor


class Objective(nn.Module):
    """A network with the layers that only training needs. `forward` returns its losses by name."""

    network: Network
    forward: Callable[[Batch, Stage], dict[str, Tensor]]

    def imprint_classifiers(self, batches: Iterable[UnaugmentedBatch]) -> None:
        """Initialise the classifiers from the embeddings of an already trained network."""

    def fit_whitening(self, batches: Iterable[UnaugmentedBatch]) -> None:
        """Fold the whitening that `loss.whiten` specifies into the network's last layer."""
