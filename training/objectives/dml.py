"""DML's training objective."""

from collections.abc import Iterable
from itertools import combinations

import torch
from torch import Tensor

from cdpm.training import losses
from cdpm.training.models.dml import Dml
from cdpm.training.objectives.base import Batch, Objective, UnaugmentedBatch
from cdpm.training.objectives.whitening import compute_whitening
from cdpm.training.recipe import Loss, Stage


class DmlObjective(Objective):
    network: Dml

    def __init__(self, network: Dml, loss: Loss) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, batch: Batch, stage: Stage) -> dict[str, Tensor]:
        similarity, signs = self.compute_pairs(batch)
        loss = self.loss
        if loss.pairs == "fisher":
            return {"fisher": losses.fisher_criterion(similarity, signs)}
        parameters = loss.alpha, loss.beta, loss.negative_cost
        return {"deviance": losses.binomial_deviance(similarity, signs, *parameters)}

    def compute_pairs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return cosines and pair signs: a triangle, or a block for each pair of cameras."""
        pixels, towers = self.network.normalize_pixels(batch.images), self.network.towers
        signs = torch.where(batch.labels[:, None] == batch.labels, 1, -1)
        signs = signs if batch.pair_mask is None else signs * batch.pair_mask
        if len(towers) == 1:
            embeddings = towers[0](pixels, self.loss.dropout)
            return losses.compute_cosines(embeddings, embeddings), signs.triu(1)
        masks = [batch.camera_indices == index for index in range(len(towers))]
        outputs = [towers[i](pixels[mask], self.loss.dropout) for i, mask in enumerate(masks)]
        return (
            torch.block_diag(*(losses.compute_cosines(*pair) for pair in combinations(outputs, 2))),
            torch.block_diag(
                *(
                    signs[row_mask][:, column_mask]
                    for row_mask, column_mask in combinations(masks, 2)
                )
            ),
        )

    @torch.no_grad()
    def fit_whitening(self, batches: Iterable[UnaugmentedBatch]) -> None:
        """Whiten in the last layer: both costs concentrate the variance in a few directions."""
        if not self.loss.whiten:
            return
        towers, outputs = self.network.towers, []
        for crops, _, camera_indices in batches:
            pixels = self.network.normalize_pixels(crops.permute(0, 3, 1, 2).float())
            for index, tower in enumerate(towers):
                outputs.append(tower(pixels[camera_indices % len(towers) == index]))
        embeddings = torch.cat(outputs)
        whitening_matrix = compute_whitening(embeddings, self.loss.whiten)
        for tower in towers:
            weight, bias = tower.get_parameter("fuse.weight"), tower.get_parameter("fuse.bias")
            weight.copy_(torch.tensordot(whitening_matrix, weight, 1))
            bias.copy_(whitening_matrix @ (bias - embeddings.mean(0)))
