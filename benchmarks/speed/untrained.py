"""Models with random weights, for timings that need no trained model."""

from dataclasses import replace
from pathlib import Path

import msgspec
import torch
from torch import nn

import cdpm.export
import cdpm.training.models
from cdpm.benchmarks.speed.scenes import draw_crops
from cdpm.export.bundling import export_bundle
from cdpm.runtime.bundle import CHECKPOINT_FILENAME
from cdpm.runtime.cache import Cache, compute_cache_key
from cdpm.runtime.files import compute_sha256
from cdpm.runtime.manifest import MANIFEST_FILENAME
from cdpm.training.calibration import measure_activation_ranges
from cdpm.training.models.checkpoint import Checkpoint
from cdpm.training.models.config import CdpmConfig, MgnConfig, ModelConfig
from cdpm.training.models.registry import build_network

HEADLESS = "CDPM without its vertical head"
MODELS: dict[str, ModelConfig] = {
    "PCB": CdpmConfig(vertical="none", horizontal="none"),
    "MGN": MgnConfig(),
    "CDPM": CdpmConfig(),
    HEADLESS: CdpmConfig(vertical="none"),
}
"""The methods of the paper's Table VI, with ResNet-50 backbones."""


def export_method(name: str) -> Path:
    """Return a bundle of `MODELS[name]`, in the precisions that are fastest on this machine."""
    precisions = ("fp16", "int8") if torch.cuda.is_available() else ("int8",)
    return export_untrained_bundle(MODELS[name], precisions)


@torch.no_grad()
def _scale_residual_branches(network: nn.Module) -> None:
    """Give a random network a trained one's activation scales, which FP16 and INT8 need."""
    for name, layer in network.named_modules():
        # With a weight of 1, each residual block doubles the activations' variance.
        if isinstance(layer, nn.BatchNorm2d) and name.endswith(("bn2", "bn3")):
            layer.weight.fill_(0.5)


def create_untrained_checkpoint(config: ModelConfig) -> Checkpoint:
    torch.manual_seed(0)
    network = build_network(config)
    _scale_residual_branches(network)
    checkpoint = Checkpoint.of(network, "Random weights, for timing.")
    ranges = measure_activation_ranges(checkpoint.network(), draw_crops(config.size, 8))
    return replace(checkpoint, ranges=ranges)


def export_untrained_bundle(config: ModelConfig, precisions: tuple[str, ...]) -> Path:
    """Return a bundle that stays in the cache until the code of the models or the export changes.

    With no `precisions` it is a checkpoint, which is all that the torch back end needs.
    """
    source_hashes = [
        compute_sha256(path)
        for package in (cdpm.export, cdpm.training.models)
        for path in sorted(Path(package.__path__[0]).rglob("*.py"))
    ]
    config_key = compute_cache_key(msgspec.json.encode(config), precisions)
    directory = Cache("benchmarks", "").directory / config_key
    stamp_path = directory / f"code-{compute_cache_key(source_hashes, torch.__version__)}"
    output_path = directory / (MANIFEST_FILENAME if precisions else CHECKPOINT_FILENAME)
    if not (stamp_path.exists() and output_path.exists()):
        if precisions:
            export_bundle(create_untrained_checkpoint(config), directory, precisions)
        else:
            directory.mkdir(parents=True, exist_ok=True)
            create_untrained_checkpoint(config).save(output_path)
        for stale_stamp_path in directory.glob("code-*"):
            stale_stamp_path.unlink()
        stamp_path.touch()
    return directory if precisions else output_path
