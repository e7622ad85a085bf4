"""The training objective of a vision transformer teacher."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cdpm.training import losses
from cdpm.training.models.vit import Vit
from cdpm.training.objectives.base import Batch, Objective, UnaugmentedBatch
from cdpm.training.objectives.cosine_softmax import cosine_softmax_loss, imprint_cosine_classifiers
from cdpm.training.recipe import Loss, Stage


class VitObjective(Objective):
    """A cosine softmax on the global feature and on each stripe, and a triplet loss on all."""

    network: Vit

    def __init__(self, network: Vit, loss: Loss, class_count: int) -> None:
        super().__init__()
        self.network, self.loss = network, loss
        segment_count, dim = len(network.segments), network.segments[0][0]
        self.classifiers = nn.Parameter(torch.randn(segment_count, class_count, dim) / dim**0.5)

    def forward(self, batch: Batch, stage: Stage) -> dict[str, Tensor]:
        network, loss, classifiers = self.network, self.loss, self.classifiers
        pooled_features = network.pool_features(
            network.normalize_pixels(batch.images), batch.boundaries
        )
        features = network.normalize_features(pooled_features)
        targets = losses.encode_one_hot(batch.labels, classifiers.shape[1])
        stripe_loss = cosine_softmax_loss(features[:, 1:], classifiers[1:], targets, batch, loss)
        triplet_loss = losses.soft_triplet_loss(features.flatten(1), batch.labels, batch.pair_mask)
        return {
            "identity": cosine_softmax_loss(features[:, :1], classifiers[:1], targets, batch, loss),
            "stripes": stripe_loss / network.config.parts,
            "soft_triplet": loss.soft_triplet * triplet_loss,
        }

    @torch.no_grad()
    def imprint_classifiers(self, batches: Iterable[UnaugmentedBatch]) -> None:
        """Also set the neck's statistics, which a pretrained backbone does not include."""
        network, outputs, labels = self.network, [], []
        for batch in batches:
            outputs.append(network.pool_features(network.preprocess(batch.images)))
            labels.append(network.repeat_for_mirrors(batch.labels))
        pooled_features = torch.cat(outputs)
        network.neck.running_var, network.neck.running_mean = torch.var_mean(pooled_features, 0)
        features = network.normalize_features(pooled_features)
        imprint_cosine_classifiers(self.classifiers, features, torch.cat(labels))
