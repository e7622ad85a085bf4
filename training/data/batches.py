"""The assembly of augmented batches. A batch depends only on the seed and the batch's index."""

import msgspec
import numpy as np
import torch
from torch import Tensor

from cdpm.training.data.augment import augment_crops
from cdpm.training.data.boundaries import BoundaryStore
from cdpm.training.data.crop_store import CropStore
from cdpm.training.data.random_generator import RandomGenerator, copy_to_device, derive_seed
from cdpm.training.data.sampler import BatchSampler
from cdpm.training.data.splice import Splice
from cdpm.training.data.training_set import UNLABELED, Indices
from cdpm.training.models.config import CdpmConfig
from cdpm.training.objectives.base import Batch
from cdpm.training.recipe import Augmentation, Recipe, Stage

FINAL_AUGMENT_START = 0.9
"""The fraction of a stage after which `final_augment_scale` applies."""
_UNSCALED_KEYS = ("flip", "shift", "zoom", "loosen", "truncate")


class BatchLoader:
    def __init__(
        self,
        recipe: Recipe,
        sampler: BatchSampler,
        crop_store: CropStore,
        boundary_store: BoundaryStore,
        has_teacher: bool = False,
    ) -> None:
        self.recipe, self.sampler, self.crop_store = recipe, sampler, crop_store
        self._boundary_store, self._has_teacher = boundary_store, has_teacher
        self._training_set, self._device = crop_store.training_set, crop_store.device

    def uses_teacher(self, stage: Stage) -> bool:
        """An IDE stage computes no embeddings, so it always trains on the labels."""
        return self._has_teacher and stage.trains != "ide"

    def get_batch(self, batch_index: int, stage: Stage, stage_fraction: float = 0.0) -> Batch:
        """Return batch `batch_index` of the run, after `stage_fraction` of `stage`."""
        recipe, device, model = self.recipe, self._device, self.recipe.model
        indices = self.sampler.get_indices(batch_index)
        settings = self._get_augmentation(stage, stage_fraction)
        generator = RandomGenerator(derive_seed(recipe.seed, batch_index, 1), device)
        crops = self.crop_store.get_crops(indices)
        source_boundaries = self._boundary_store.get_boundaries(indices, crops)
        silhouettes = self._boundary_store.get_silhouettes(indices)
        labels = copy_to_device(self._training_set.labels[indices].clip(0), device)

        splice = None
        if settings.splice:
            splice = Splice(len(indices), recipe.sampling.per_person, settings.splice, generator)
            crops = splice.mix_images(crops.float())
            source_boundaries = splice.mix_boundaries(source_boundaries)
            silhouettes = None if silhouettes is None else splice.mix_silhouettes(silhouettes)
        full_height = torch.arange(2.0, device=device).expand(len(indices), 2)
        has_boundaries = ~source_boundaries.isnan().any(1)
        source_boundaries = torch.where(has_boundaries[:, None], source_boundaries, full_height)
        images, moved_boundaries, is_reframed = augment_crops(
            crops, source_boundaries, silhouettes, settings, generator
        )
        # A crop with a missing part is divided into uniform stripes (section III-B).
        is_aligned = (has_boundaries | is_reframed)[:, None]
        boundaries = torch.where(is_aligned, moved_boundaries, full_height)
        # Unpasted crops would teach the head that a box without paste artefacts is tight. Under
        # `visible_parts` they train it too, because its scores on such crops weight the parts.
        if settings.loosen and not (isinstance(model, CdpmConfig) and model.visible_parts):
            has_boundaries = has_boundaries & is_reframed

        band_labels = None
        if splice is not None:
            assert isinstance(model, CdpmConfig)
            is_uniform = model.vertical == "none" or stage.trains != "all"
            # Map the span that the parts divide back to the coordinates before augmentation.
            spans = (full_height if is_uniform else boundaries) - moved_boundaries[:, :1]
            spans = spans / moved_boundaries.diff(dim=1)
            spans = torch.lerp(source_boundaries[:, :1], source_boundaries[:, 1:], spans)
            band_labels = splice.compute_band_labels(labels, spans)
            labels = splice.mix_labels(labels)
        class_mask, pair_mask = self._compute_masks(indices, splice)
        return Batch(
            images,
            labels,
            copy_to_device(self._training_set.camera_indices[indices], device),
            boundaries,
            has_boundaries,
            band_labels,
            class_mask,
            pair_mask,
            stage_fraction=torch.full((), stage_fraction, device=device),
        )

    def _get_augmentation(self, stage: Stage, stage_fraction: float) -> Augmentation:
        settings = stage.augment or self.recipe.augment
        changes: dict[str, float] = {}
        if stage_fraction >= FINAL_AUGMENT_START:
            changes = {
                key: value * stage.final_augment_scale
                for key, value in msgspec.structs.asdict(settings).items()
                if isinstance(value, float) and key not in _UNSCALED_KEYS
            }
        can_loosen = self._boundary_store.is_assumed or settings.loosen_annotated
        if stage.trains != "all" or not can_loosen:
            changes["loosen"] = 0.0
        if not self.uses_teacher(stage):
            changes |= {"dye": 0.0, "blend": 0.0}
        return msgspec.structs.replace(settings, **changes)

    def _compute_masks(
        self, indices: Indices, splice: Splice | None
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Return `class_mask` and `pair_mask`, or None for both if there is only one data set.

        A spliced crop belongs to the data sets of all its pieces; to none if one is unlabelled.
        """
        training_set = self._training_set
        dataset_count = training_set.dataset_indices[-1] + 1
        if dataset_count == 1 or not training_set.class_count:
            return None, None
        one_hot = training_set.dataset_indices[indices, None] == np.arange(dataset_count)
        one_hot &= training_set.labels[indices, None] != UNLABELED
        membership = copy_to_device(one_hot, self._device)
        if splice is not None:
            piece_membership = membership[splice.source_indices]
            membership = piece_membership.any(0) & piece_membership.any(2, keepdim=True).all(0)
        class_mask = membership[:, copy_to_device(training_set.class_dataset_indices, self._device)]
        return class_mask, (membership[:, None] & membership).any(2)
