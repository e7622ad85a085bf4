"""CDPM's training objective (Eq. 8), the stages that precede it, and distillation into a CDPM."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cdpm.training import losses
from cdpm.training.models.branches import compute_coverage
from cdpm.training.models.cdpm_net import Cdpm
from cdpm.training.objectives.base import Batch, Objective, UnaugmentedBatch
from cdpm.training.objectives.cosine_softmax import cosine_softmax_loss, imprint_cosine_classifiers
from cdpm.training.objectives.whitening import compute_class_means, whiten_layer
from cdpm.training.recipe import Loss, Stage

IMPRINTED_LOGIT = 9.0
"""An imprinted classifier's logit at its class mean: about the optimum under label smoothing."""


class CdpmObjective(Objective):
    network: Cdpm

    def __init__(self, network: Cdpm, loss: Loss, class_count: int) -> None:
        super().__init__()
        self.network, self.loss = network, loss
        config = network.config
        if loss.cosine_scale:
            dim = len(network.segments) * config.part_dim
            self.classifiers = nn.Parameter(torch.randn(1, class_count, dim) / dim**0.5)
        else:
            part_count = config.parts + sum(config.granularities)
            weights = 0.001 * torch.randn(part_count, config.part_dim, class_count)
            self.classifiers = nn.Parameter(weights)
            self.biases = nn.Parameter(torch.zeros(part_count, 1, class_count))
        self.ide = nn.Sequential(nn.Dropout(), nn.Linear(network.backbone.channels, class_count))
        self.class_count = class_count

    def forward(self, batch: Batch, stage: Stage) -> dict[str, Tensor]:
        network = self.network
        feature_maps = network.backbone(network.normalize_pixels(batch.images))
        if stage.trains == "ide":
            logits = self.ide(feature_maps[:, : network.backbone.channels].mean((2, 3)))[:, None]
            return {
                "identity": self._compute_identity_loss(
                    logits, self._build_targets(batch, (1,)), batch
                )
            }

        is_full_model = stage.trains == "all"
        if is_full_model and network.vertical is not None:
            alignment_losses, regions, scores = self._align_parts(feature_maps, batch)
        else:
            alignment_losses, regions, scores = {}, network.get_uniform_windows(feature_maps), None
        embeddings = network.embed_parts(feature_maps, regions, is_full_model).float()
        visibility = torch.ones_like(embeddings)
        if scores is not None:
            visibility = network.config.geometry.weight_parts(visibility, scores, torch)
        if batch.teacher_embeddings is None:
            return alignment_losses | self._compute_label_losses(embeddings, visibility, batch)

        # The target loses the parts that lie outside the box, as the student's embedding does.
        embeddings, targets = embeddings * visibility, batch.teacher_embeddings * visibility
        teacher_losses = {"distillation": losses.distillation_loss(embeddings, targets)}
        if batch.teacher_queue is not None and batch.queue_indices is not None:
            teacher_losses["ranking"] = self.loss.ranking * losses.ranking_loss(
                embeddings, targets, batch.teacher_queue, batch.queue_indices
            )
        return alignment_losses | teacher_losses

    def _align_parts(
        self, feature_maps: Tensor, batch: Batch
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Return the vertical head's losses, the parts' regions, and (N, K, R) window scores."""
        network, loss, geometry = self.network, self.loss, self.network.config.geometry
        assert network.vertical is not None
        spans = losses.compute_part_spans(batch.boundaries, geometry)
        labels = losses.compute_window_labels(spans, geometry)
        target_offsets = losses.compute_window_offsets(spans, geometry)
        logits, offsets = network.score_windows(feature_maps)
        regressed_offsets = target_offsets[:, :: network.vertical.regressed_parts.step]
        classification_loss = losses.classification_loss(logits, labels, batch.has_boundaries)
        regression_loss = losses.regression_loss(offsets, regressed_offsets, batch.has_boundaries)
        alignment_losses = {
            "windows": loss.window_class * classification_loss,
            "offsets": loss.window_offset * regression_loss,
        }
        if loss.predicted_windows:
            outputs, regions = network.select_regions(logits.detach(), offsets.detach())
            return alignment_losses, network.drop_mirrors(regions), outputs["scores"]
        regions = spans if geometry.whole_body else target_offsets.abs().argmin(2)
        return alignment_losses, regions, labels[:, :-1]

    def _compute_label_losses(
        self, embeddings: Tensor, visibility: Tensor, batch: Batch
    ) -> dict[str, Tensor]:
        """Return the identity and triplet losses. `visibility` is (N, D), like `embeddings`."""
        loss, config = self.loss, self.network.config
        parts = embeddings.unflatten(1, (-1, config.part_dim)).transpose(0, 1)
        embeddings = embeddings * visibility
        if loss.cosine_scale:
            targets = self._build_targets(batch, (1,))
            identity_loss = cosine_softmax_loss(
                embeddings[:, None], self.classifiers, targets, batch, loss
            )
        else:
            part_count = len(self.biases)
            logits = torch.baddbmm(self.biases, parts[:part_count], self.classifiers)
            targets = self._build_targets(batch, (config.parts, *config.granularities))
            part_weights = visibility[:, :: config.part_dim, None][:, :part_count]
            identity_loss = self._compute_identity_loss(
                logits.transpose(0, 1), targets * part_weights, batch
            )
        label_losses = {"identity": identity_loss}
        if config.holistic:
            label_losses["triplet"] = losses.triplet_loss(
                parts[-1], batch.labels, loss.triplet_margin, batch.pair_mask
            )
        if loss.soft_triplet:
            label_losses["soft_triplet"] = loss.soft_triplet * losses.soft_triplet_loss(
                embeddings, batch.labels, batch.pair_mask
            )
        return label_losses

    def _compute_identity_loss(self, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        return losses.identity_loss(logits, targets, self.loss.label_smoothing, batch.class_mask)

    def _build_targets(self, batch: Batch, part_counts: tuple[int, ...]) -> Tensor:
        """Return (N, 1 or parts, C) probabilities. In a spliced crop they follow the bands."""
        if (bands := batch.band_labels) is None:
            return losses.encode_one_hot(batch.labels, self.class_count)
        coverage = [
            compute_coverage(part_count, bands.shape[1], bands.device) for part_count in part_counts
        ]
        labels, fractions = torch.broadcast_tensors(bands[:, None], torch.cat(coverage))
        targets: Tensor = fractions.new_zeros(*labels.shape[:2], self.class_count)
        return targets.scatter_add(2, labels, fractions)

    @torch.no_grad()
    def imprint_classifiers(self, batches: Iterable[UnaugmentedBatch]) -> None:
        """Point each classifier at its class's mean embedding (Qi et al., 2018)."""
        embeddings, labels = self._collect_raw_embeddings(batches)
        if self.loss.cosine_scale:
            imprint_cosine_classifiers(self.classifiers, embeddings[:, None], labels)
            return
        parts = embeddings.unflatten(1, (-1, self.network.config.part_dim))[:, : len(self.biases)]
        center = parts.mean(0)
        means = compute_class_means(parts - center, labels, self.class_count)
        mean_norm = means[labels.unique()].norm(dim=2, keepdim=True).mean(0).clamp(min=1e-3)
        weights = nn.functional.normalize(means, dim=2) * (IMPRINTED_LOGIT / mean_norm)
        self.classifiers.copy_(weights.permute(1, 2, 0))
        self.biases.copy_(-center[:, None] @ self.classifiers)

    @torch.no_grad()
    def fit_whitening(self, batches: Iterable[UnaugmentedBatch]) -> None:
        """Whiten each part in its last layer, if that layer is linear and not shared."""
        network = self.network
        if not self.loss.whiten or not network.config.linear_parts:
            return
        embeddings, labels = self._collect_raw_embeddings(batches)
        widths = [level.embed.norm.num_features for level in network.levels]
        for level, outputs in zip(network.levels, embeddings.split(widths, 1), strict=True):
            whiten_layer(level.embed, outputs, labels, self.loss.whiten)

    def _collect_raw_embeddings(self, batches: Iterable[UnaugmentedBatch]) -> tuple[Tensor, Tensor]:
        """Return the last layer's outputs for the crops and any mirror images, and their labels."""
        embeddings, labels = [], []
        for batch in batches:
            embeddings.append(self.network(batch.images)["raw_vectors"])
            labels.append(self.network.repeat_for_mirrors(batch.labels))
        return torch.cat(embeddings), torch.cat(labels)
