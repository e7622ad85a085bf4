"""The teachers of a distillation run.

A teacher embeds the student's own augmented crop (Beyer et al., 2022), so it can label spliced,
hue-rotated, blended and unlabelled crops.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from cdpm.runtime.errors import CdpmError
from cdpm.training.data.crop_store import CropStore, resize_crops
from cdpm.training.devices import enable_autocast
from cdpm.training.inference import embed_crops
from cdpm.training.models.cdpm_net import Cdpm
from cdpm.training.models.checkpoint import Checkpoint
from cdpm.training.models.network import Network
from cdpm.training.models.vit import Vit
from cdpm.training.objectives.base import Batch
from cdpm.training.objectives.whitening import compute_principal_axes
from cdpm.training.recipe import Recipe

QUEUE_BATCH_COUNT = 32
PROJECTION_CROP_COUNT = 20000


class Teachers:
    """Labels the batches with each of the teachers in turn."""

    def __init__(self, checkpoints: Sequence[Checkpoint], student: Network, recipe: Recipe) -> None:
        self._student, self._device = student, student.pixel_mean.device
        self.networks = [checkpoint.network().to(self._device) for checkpoint in checkpoints]
        if not isinstance(student, Cdpm) or any(network.views for network in self.networks):
            raise CdpmError(
                '--teacher needs a recipe with model.kind = "cdpm", and a teacher that is not '
                "view-specific. Choose another --recipe or --teacher."
            )
        self.state: dict[str, Tensor] = {}
        """The tensors `projection<i>` and `queue<i>` of teacher i, which the resume file stores."""
        dim = sum(segment_length for segment_length, _ in student.segments)
        for index in range(len(checkpoints) if recipe.loss.ranking else 0):
            queue_size = QUEUE_BATCH_COUNT * recipe.sampling.batch
            self.state[f"queue{index}"] = torch.zeros(queue_size, dim, device=self._device)

    def fit_projections(self, crop_store: CropStore, max_crop_count: int) -> None:
        """Map each teacher into the student's space, and all teachers into the same space.

        A single CDPM teacher with the student's parts needs no projection.
        """
        indices = crop_store.training_set.select_evenly(min(max_crop_count, PROJECTION_CROP_COUNT))
        first_teacher = self.networks[0]
        has_same_parts = (
            isinstance(first_teacher, Cdpm) and first_teacher.segments == self._student.segments
        )
        if has_same_parts and len(self.networks) == 1:
            return
        reference = embed_crops(self._student.eval(), crop_store, indices, "embedding")
        for index, network in enumerate(self.networks):
            embeddings = embed_crops(network, crop_store, indices, f"teacher {index + 1}")
            self.state[f"projection{index}"] = projection = fit_projection(embeddings, reference)
            reference = nn.functional.normalize(embeddings @ projection)

    @torch.no_grad()
    def label_batch(self, batch: Batch, step: int) -> Batch:
        """Add a teacher's embeddings to `batch`.

        Every other crop is mirrored for the teacher. The student cannot tell which, so it learns
        the mean of both embeddings, which is more accurate than either.
        """
        teacher_step, index = divmod(step, len(self.networks))
        network, crops = self.networks[index], batch.images.permute(0, 2, 3, 1).clone()
        crops[1::2] = crops[1::2].flip(2)
        extra_inputs = [batch.boundaries] if isinstance(network, Vit) else []
        with enable_autocast(self._device):
            embeddings = network(resize_crops(crops, network.config.size), *extra_inputs)["vectors"]
        if (projection := self.state.get(f"projection{index}")) is not None:
            embeddings = nn.functional.normalize(embeddings @ projection)
        batch = replace(batch, teacher_embeddings=embeddings)
        if (queue := self.state.get(f"queue{index}")) is None:
            return batch
        start = teacher_step % QUEUE_BATCH_COUNT * len(crops)
        queue_indices = torch.arange(start, start + len(crops), device=self._device)
        queue[queue_indices] = embeddings
        return replace(batch, teacher_queue=queue, queue_indices=queue_indices)


def fit_projection(embeddings: Tensor, reference: Tensor) -> Tensor:
    """Return the (T, D) map from (N, T) `embeddings` to the space of the (N, D) `reference`.

    It keeps the top D principal directions, and rotates them onto `reference` (orthogonal
    Procrustes). So the student starts near its targets, and each of its parts gets the
    directions that describe that part of the body.
    """
    embeddings, reference = embeddings.double(), reference.double()
    axes = compute_principal_axes(embeddings, reference.shape[1])
    left_vectors, _, right_vectors = torch.linalg.svd(
        (embeddings @ axes).T @ reference, full_matrices=False
    )
    projection: Tensor = axes @ left_vectors @ right_vectors
    return projection.float()
