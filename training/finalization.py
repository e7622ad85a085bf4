"""The work after the last step: whitening, calibration, parent mappings and the held-out score."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from cdpm.runtime.bundle import get_parent_mappings_path
from cdpm.runtime.evaluation.provenance import encode_trained_crops
from cdpm.runtime.evaluation.samples import Dataset
from cdpm.runtime.files import write_atomically
from cdpm.runtime.gallery.mapping import chain_mappings, fit_embedding_mapping
from cdpm.training import skip
from cdpm.training.calibration import CALIBRATION_IMAGES, measure_activation_ranges
from cdpm.training.data.crop_store import CropStore
from cdpm.training.data.training_set import TrainingSet
from cdpm.training.divergence import check_finite
from cdpm.training.held_out import score_held_out
from cdpm.training.inference import embed_crops
from cdpm.training.losses import contrastive_loss
from cdpm.training.models.checkpoint import Checkpoint
from cdpm.training.models.network import Network
from cdpm.training.objectives.base import Objective
from cdpm.training.recipe import Recipe
from cdpm.training.run_record import HeldOutScore

WHITENING_CROP_COUNT = 4096
SKIP_CROP_COUNT = 16384
MAPPING_CROP_COUNT = 3072
DISTRACTOR_COUNT = 2000


@dataclass(frozen=True)
class ParentModel:
    checkpoint: Checkpoint
    mappings: Mapping[str, np.ndarray]
    """The maps from its own ancestors' embeddings, by fingerprint."""


@dataclass(frozen=True)
class Provenance:
    terms: str
    trained_on: tuple[str, ...]
    trained_crops: str


def collect_provenance(
    datasets: Sequence[Dataset], training_set: TrainingSet, sources: Sequence[Checkpoint]
) -> Provenance:
    """Combine the terms and the training data of `datasets` and of the `sources` of the weights."""
    terms: list[str] = []
    for text in [source.terms for source in sources] + [dataset.terms for dataset in datasets]:
        terms += [] if any(text in earlier_text for earlier_text in terms) else [text]
    origins = [origin for source in sources for origin in source.trained_on]
    paths = (training_set.samples[index].path for index in training_set.training_indices)
    return Provenance(
        " ".join(terms).strip(),
        tuple(dict.fromkeys(origins + [dataset.origin for dataset in datasets])),
        encode_trained_crops(paths, [source.trained_crops for source in sources]),
    )


class Finalizer:
    """Each pass over the crops uses at most `max_crop_count` of them."""

    def __init__(
        self,
        recipe: Recipe,
        crop_store: CropStore,
        parents: Sequence[ParentModel],
        held_out_queries: list[list[int]],
        max_crop_count: int,
        has_teacher: bool,
    ) -> None:
        self._recipe, self._crop_store, self._parents = recipe, crop_store, parents
        self._held_out_queries = held_out_queries

        def select_indices(
            crop_count: int, is_needed: object, labeled_only: bool = False
        ) -> np.ndarray:
            crop_count = min(crop_count, max_crop_count) if is_needed else 0
            return crop_store.training_set.select_evenly(crop_count, labeled_only)

        # A student inherits its teacher's whitening.
        needs_whitening = recipe.loss.whiten and not has_teacher
        self._whitening_indices = select_indices(
            WHITENING_CROP_COUNT, needs_whitening, labeled_only=True
        )
        self._skip_indices = select_indices(SKIP_CROP_COUNT, recipe.fit_skip, labeled_only=True)
        self._calibration_indices = select_indices(CALIBRATION_IMAGES, True)
        self._mapping_indices = select_indices(MAPPING_CROP_COUNT, parents)
        self._distractor_indices = select_indices(
            DISTRACTOR_COUNT, held_out_queries, labeled_only=True
        )

    def estimate_seconds(self, seconds_per_crop: float) -> float:
        crop_count = (
            len(self._whitening_indices)
            + len(self._skip_indices)
            + 2 * len(self._calibration_indices)
            + (1 + len(self._parents)) * len(self._mapping_indices)
            + sum(map(len, self._held_out_queries))
            + len(self._distractor_indices)
        )
        return crop_count * seconds_per_crop + self._estimate_metric_seconds()

    def _estimate_metric_seconds(self) -> float:
        """Time the loss of one of `fit_skip`'s steps, which is about half of the step."""
        if not len(self._skip_indices):
            return 0.0
        crop_count = min(len(self._skip_indices), skip.MAX_BATCH_SIZE)
        embeddings = torch.ones(crop_count, 192, device=self._crop_store.device, requires_grad=True)
        labels = torch.arange(crop_count, device=embeddings.device) // 4
        start_time = time.monotonic()
        torch.autograd.grad(contrastive_loss(embeddings, labels, 1), embeddings)[0].cpu()
        return 2 * skip.STEP_COUNT * (time.monotonic() - start_time)

    def write_model(
        self, objective: Objective, provenance: Provenance, path: Path
    ) -> tuple[Checkpoint, HeldOutScore | None]:
        crop_store, network = self._crop_store, objective.eval().network
        with tqdm(total=4, desc="finalizing", bar_format="{l_bar}{bar}| {elapsed}") as progress_bar:
            if len(indices := self._whitening_indices):
                objective.fit_whitening(crop_store.iterate_batches(indices, "whitening"))
            if len(indices := self._skip_indices):
                batches = crop_store.iterate_batches(indices, "fitting skip")
                network = skip.fit_skip(network, batches, self._recipe.fit_skip)
            progress_bar.update()

            checkpoint = Checkpoint.of(network, **vars(provenance))
            check_finite(checkpoint.tensors)
            network = checkpoint.network().to(crop_store.device)
            crops = crop_store.get_crops(self._calibration_indices).cpu().numpy()
            ranges = measure_activation_ranges(network, crops)
            check_finite({name: torch.tensor(limits) for name, limits in ranges.items()})
            progress_bar.update()

            # The mappings come first, so that the model is never on disk without them.
            self._write_parent_mappings(network, checkpoint.identity, path)
            replace(checkpoint, ranges=ranges).save(path)
            progress_bar.update()
            score = None
            if (queries := self._held_out_queries) and not network.views:
                score = score_held_out(network, crop_store, queries, self._distractor_indices)
            progress_bar.update()
        return checkpoint, score

    def _write_parent_mappings(self, network: Network, fingerprint: str, path: Path) -> None:
        """Store linear maps from the parents' embeddings, so that their galleries migrate."""
        crop_store, indices = self._crop_store, self._mapping_indices
        if not self._parents or network.views:
            return
        embeddings = embed_crops(network, crop_store, indices, "mapping").cpu()
        mappings: dict[str, np.ndarray] = {}
        for parent in self._parents:
            parent_network = parent.checkpoint.network().to(crop_store.device)
            parent_embeddings = embed_crops(parent_network, crop_store, indices, "parent").cpu()
            mapping = fit_embedding_mapping(parent_embeddings.numpy(), embeddings.numpy())
            mappings |= chain_mappings(parent.checkpoint.identity, mapping, parent.mappings)
        mappings = {key: matrix.astype(np.float16) for key, matrix in mappings.items()}
        with write_atomically(get_parent_mappings_path(path, fingerprint)) as temporary_path:
            np.savez(temporary_path, allow_pickle=False, **mappings)
