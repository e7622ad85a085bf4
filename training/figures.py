"""The data of the paper's figures of a network's internals: t-SNE (Fig. 11), Grad-CAM (Fig. 12)."""

import numpy as np
import torch
from torch import Tensor

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.preprocess.resize import Pixels
from cdpm.training.models.cdpm_net import Cdpm
from cdpm.training.models.network import Network
from cdpm.training.models.reference import compute_reference_outputs


def compute_regressor_features(network: Network, images: Pixels) -> np.ndarray:
    """(N, K, head_dim): the input of each regressor's last layer, at its part's window."""
    if not isinstance(network, Cdpm) or network.vertical is None:
        raise CdpmError("tsne needs a CDPM with a vertical head. Give such a model as --model.")
    batches: list[Tensor] = []
    layer = network.vertical.regress
    with layer.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].detach())):
        windows = compute_reference_outputs(network, images)["windows"]
    features = torch.cat(batches).flatten(2).unflatten(1, (layer.groups, -1)).numpy()
    return np.take_along_axis(features, windows[:, :, None, None], 3).squeeze(3)


def compute_tsne(features: np.ndarray) -> np.ndarray:
    """(N, K, C) features to (N, K, 2) points."""
    from sklearn.manifold import TSNE

    crop_count, part_count, _ = features.shape
    if crop_count < 2:
        raise CdpmError(f"tsne needs at least 2 crops, but got {crop_count}. Give more crops.")
    tsne = TSNE(perplexity=min(30, crop_count * part_count - 1), random_state=0)
    points: np.ndarray = tsne.fit_transform(features.reshape(crop_count * part_count, -1))
    return points.reshape(crop_count, part_count, 2)


def compute_grad_cam(network: Network, image: Pixels) -> np.ndarray:
    """(segments, h, w) heat maps from 0 to 1: the positions on which each segment depends.

    A checkpoint has no classifier, so the score is the segment's dot product with a detached copy.
    Gradients weight the map at each position. Their mean over the map would lose the fact that a
    part's gradients are zero outside its window.
    """
    maps: list[Tensor] = []

    def record_output(layer: object, inputs: object, output: Tensor) -> Tensor:
        maps.append(output.detach().requires_grad_())
        return maps[0]

    with network.grad_cam_layer.register_forward_hook(record_output), torch.enable_grad():
        embedding = network(torch.tensor(image[None]))["raw_vectors"][0]
        heat_maps = []
        for segment in embedding.split([segment_length for segment_length, _ in network.segments]):
            score = segment @ segment.detach()
            (gradient,) = torch.autograd.grad(score, maps[0], retain_graph=True)
            heat_maps.append((gradient * maps[0]).sum(1)[0].relu().detach())
    stacked_heat_maps = torch.stack(heat_maps)
    return (
        stacked_heat_maps / stacked_heat_maps.amax((1, 2), keepdim=True).clamp(min=1e-12)
    ).numpy()
