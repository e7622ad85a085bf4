"""A checkpoint as a servable model: its manifest, and PyTorch's reference outputs."""

from functools import cache, partial
from pathlib import Path

import torch

from cdpm.runtime.bundle import Arrays, ModelArtifact
from cdpm.runtime.manifest import Manifest, Segment
from cdpm.runtime.preprocess.resize import Pixels
from cdpm.runtime.references import draw_reference_inputs
from cdpm.training.models.checkpoint import Checkpoint, load_checkpoint
from cdpm.training.models.network import Network

BATCH_SIZE = 16


@torch.no_grad()
def compute_reference_outputs(network: Network, images: Pixels, view: str | None = None) -> Arrays:
    """Return the (N, H, W, 3) `images` and the outputs that an engine must match, in FP32."""
    network, device = network.select_view(view), network.pixel_mean.device
    batches = [network(batch.to(device)) for batch in torch.tensor(images).split(BATCH_SIZE)]
    return {"images": images} | {
        name: torch.cat([outputs[name] for outputs in batches]).cpu().numpy()
        for name in batches[0]
        if name != "raw_vectors"
    }


def build_manifest(checkpoint: Checkpoint, network: Network) -> Manifest:
    """Return the manifest of a bundle that has no files yet."""
    return Manifest(
        identity=checkpoint.identity,
        terms=checkpoint.terms,
        trained_on=checkpoint.trained_on,
        trained_crops=checkpoint.trained_crops,
        height=network.config.height,
        width=network.config.width,
        segments=tuple(Segment(*segment) for segment in network.segments),
        stripes=tuple(network.stripes),
        selection=network.selection,
        views=network.views,
    )


def open_checkpoint(path: Path) -> ModelArtifact:
    """The `checkpoint-loader` plugin."""
    checkpoint = load_checkpoint(path)
    network = checkpoint.network()
    images = draw_reference_inputs(network.config.size)
    get_reference_outputs = cache(partial(compute_reference_outputs, network, images))
    return ModelArtifact(path, build_manifest(checkpoint, network), path, get_reference_outputs)
