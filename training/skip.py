"""Third-layer fusion: fitting a trained CDPM's parts to read the backbone's layer 3 too.

Layer 4 is specialised to the training cameras. A linear metric on layer 3 is weaker on those and
stronger on others, and the two together beat layer 4 on both. No training loss rewards a gain on
other cameras only, so the metric is fitted after training and its relative length is a setting.
"""

from collections.abc import Iterable

import msgspec
import torch
from torch import Tensor, nn

from cdpm.training.losses import contrastive_loss
from cdpm.training.models.cdpm_net import Cdpm
from cdpm.training.models.config import MAX_GAIN
from cdpm.training.models.network import Network
from cdpm.training.objectives.base import UnaugmentedBatch
from cdpm.training.objectives.whitening import (
    compute_principal_axes,
    compute_within_class_whitening,
)

METRIC_DIM = 32
"""The output dimension of each part's metric."""
STEP_COUNT, LEARNING_RATE, TEMPERATURE = 300, 0.02, 0.07
MAX_BATCH_IDENTITIES, MAX_BATCH_SIZE = 150, 1024
WHITENING_FLOOR = 0.02


@torch.no_grad()
def fit_skip(
    trained_network: Network, batches: Iterable[UnaugmentedBatch], relative_length: float
) -> Cdpm:
    """Return a copy whose parts include the metric, at `relative_length` times their own length.

    The last layer concatenates the two and projects them on `part_dim` principal directions.
    """
    assert isinstance(trained_network, Cdpm)
    network = _add_skip_weights(trained_network, trained_network.config.skip or 1.0)
    pooled_features, identity_labels = _collect_pooled_features(network, batches)
    skip_start, gain = network.backbone.channels, 1.0
    if (
        not trained_network.config.skip
    ):  # The two layers share one INT8 scale, so their peaks must match.
        layer4_peak, layer3_peak = (
            x.amax((0, 2)).mean() for x in pooled_features[0].split(skip_start, 2)
        )
        gain = round(float((layer4_peak / (layer3_peak + 1e-12)).clamp(1 / MAX_GAIN, MAX_GAIN)), 2)
        network = _add_skip_weights(trained_network, gain)
    for level, inputs in zip(network.levels, pooled_features, strict=True):
        inputs[..., skip_start:] *= gain
        mean = inputs.mean(1, keepdim=True)
        inputs -= mean
        trained_kernel = level.embed.get_affine()[0].unflatten(0, (len(inputs), -1)).mT
        embeddings = inputs @ trained_kernel
        metric = learn_metric(inputs[..., skip_start:], identity_labels)
        metric = nn.functional.pad(metric, (0, 0, skip_start, 0))
        metric *= relative_length * _get_mean_norm(embeddings) / _get_mean_norm(inputs @ metric)
        kernel = torch.cat([trained_kernel, metric], 2)
        kernel = kernel @ compute_principal_axes(inputs @ kernel, network.config.part_dim)
        # Rotating towards the trained axes spreads the range evenly over the outputs, for INT8.
        left_vectors, _, right_vectors = torch.linalg.svd((inputs @ kernel).mT @ embeddings)
        kernel = kernel @ left_vectors @ right_vectors
        outputs = (inputs @ kernel).transpose(0, 1).flatten(1)
        level.embed.set_affine(kernel.mT.flatten(0, 1), -(mean @ kernel).flatten(), outputs)
    return network


def learn_metric(inputs: Tensor, identity_labels: Tensor) -> Tensor:
    """Fit (parts, C, METRIC_DIM) projections of centred (parts, N, C) `inputs` contrastively."""
    whitening = compute_within_class_whitening(
        inputs.transpose(0, 1), identity_labels, WHITENING_FLOOR
    )
    inputs = inputs @ whitening
    # Start from the linear discriminants, scaled so that the weights are about 1.
    projections = compute_principal_axes(inputs, METRIC_DIM) * inputs.shape[2] ** 0.5
    optimizer = torch.optim.Adam([projections.requires_grad_()])
    generator = torch.Generator().manual_seed(0)
    labels, identity_count = identity_labels.cpu(), int(identity_labels.max()) + 1
    for step in range(STEP_COUNT):
        identities = torch.randperm(identity_count, generator=generator)[:MAX_BATCH_IDENTITIES]
        indices = torch.isin(labels, identities).nonzero()[:, 0]
        indices = indices[torch.randperm(len(indices), generator=generator)[:MAX_BATCH_SIZE]]
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - step / STEP_COUNT))
        optimizer.zero_grad()
        with torch.enable_grad():
            embeddings = (inputs[:, indices] @ projections).transpose(0, 1).flatten(1)
            loss = contrastive_loss(embeddings, identity_labels[indices], TEMPERATURE)
            torch.autograd.backward(loss)
        optimizer.step()
    return torch.bmm(whitening, projections.detach())


def _add_skip_weights(trained_network: Cdpm, gain: float) -> Cdpm:
    """Return an equivalent network with `skip = gain`. Any added weights are zero."""
    network = Cdpm(msgspec.structs.replace(trained_network.config, skip=gain))
    state = trained_network.state_dict()
    for name, tensor in network.state_dict().items():
        if tensor.shape != state[name].shape:
            added_count = tensor.shape[1] - state[name].shape[1]
            state[name] = nn.functional.pad(state[name], (0, 0, 0, 0, 0, added_count))
    network.load_state_dict(state)
    return network.to(trained_network.pixel_mean.device).eval().requires_grad_(False)


def _collect_pooled_features(
    network: Cdpm, batches: Iterable[UnaugmentedBatch]
) -> tuple[list[Tensor], Tensor]:
    """Return each level's (parts, N, C) inputs to its last layer, and identity labels from 0."""
    recorded_inputs: dict[nn.Module, list[Tensor]] = {level.embed: [] for level in network.levels}

    def record_input(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        recorded_inputs[layer].append(inputs[0].flatten(1))

    hooks, labels = [layer.register_forward_pre_hook(record_input) for layer in recorded_inputs], []
    for batch in batches:
        network(batch.images)
        labels.append(network.repeat_for_mirrors(batch.labels))
    for hook in hooks:
        hook.remove()
    pooled_features = [
        torch.cat(recorded_inputs[level.embed])
        .unflatten(1, (len(level.coverage), -1))
        .transpose(0, 1)
        for level in network.levels
    ]
    return pooled_features, torch.cat(labels).unique(return_inverse=True)[1]


def _get_mean_norm(features: Tensor) -> Tensor:
    """(parts, N, C) to (parts, 1, 1)."""
    mean_norm: Tensor = features.norm(dim=2, keepdim=True).mean(1, keepdim=True)
    return mean_norm.clamp(min=1e-12)
