"""MGN's training objective, for the training times of Table VI."""

import torch
from torch import Tensor, nn

from cdpm.training import losses
from cdpm.training.models.mgn import SEGMENT_COUNT, SEGMENT_DIM, Mgn
from cdpm.training.objectives.base import Batch, Objective
from cdpm.training.recipe import Loss, Stage


class MgnObjective(Objective):
    """A classifier on each segment and one triplet loss: the cost of MGN's step, not its recipe."""

    network: Mgn

    def __init__(self, network: Mgn, loss: Loss, class_count: int) -> None:
        super().__init__()
        self.network, self.margin = network, loss.triplet_margin
        weights = 0.001 * torch.randn(SEGMENT_COUNT, SEGMENT_DIM, class_count)
        self.classifiers = nn.Parameter(weights)

    def forward(self, batch: Batch, stage: Stage) -> dict[str, Tensor]:
        embeddings = self.network.embed_pixels(self.network.normalize_pixels(batch.images))
        segments = embeddings.unflatten(1, (SEGMENT_COUNT, -1))
        logits = torch.einsum("nkd,kdc->nkc", segments, self.classifiers)
        return {
            "identity": losses.identity_loss(logits, batch.labels, class_mask=batch.class_mask),
            "triplet": losses.triplet_loss(embeddings, batch.labels, self.margin, batch.pair_mask),
        }
