"""Check every back end here against the model's reference outputs."""

import argparse
from contextlib import closing
from pathlib import Path

from cdpm.cli.command import Report, add_model_argument
from cdpm.cli.verification import read_sample_crops, tabulate_results
from cdpm.export.verify import ExpectedOutputs, describe_failures, verify_backends
from cdpm.runtime.backends.engine import EngineConfig
from cdpm.runtime.backends.registry import open_engine
from cdpm.runtime.bundle import ModelArtifact, open_model
from cdpm.runtime.errors import CdpmError, explain_missing_extra
from cdpm.runtime.messages import quote_path
from cdpm.runtime.preprocess.crops import ResizedCrops
from cdpm.runtime.preprocess.resize import Pixels
from cdpm.runtime.references import draw_reference_inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, "BUNDLE")
    parser.add_argument("--images", type=Path, metavar="DIR", help="check on these crops too")
    parser.add_argument("--checkpoint", type=Path, help="compute PyTorch's outputs from this file")


def run(arguments: argparse.Namespace) -> Report:
    model, expected_outputs = open_model(arguments.model), None
    images = read_sample_crops(arguments.images, (model.manifest.height, model.manifest.width))
    if arguments.checkpoint or (images is not None and model.checkpoint):
        expected_outputs = _compute_pytorch_outputs(
            model, arguments.checkpoint or model.checkpoint, images
        )
    elif images is not None:
        expected_outputs = _compute_fp32_outputs(model, images)
    verification_results, skip_reasons = verify_backends(model, expected_outputs)
    records, text = tabulate_results(verification_results)
    text += "".join(f"\nskipped {name}: {reason}" for name, reason in skip_reasons.items())
    error_message = (
        describe_failures(verification_results, quote_path(model.path))
        if verification_results
        else "No back end is available on this machine."
    )
    return Report(
        {"ok": not error_message, "checks": records, "skipped": skip_reasons}, text, error_message
    )


def _compute_pytorch_outputs(
    model: ModelArtifact, path: Path | None, images: Pixels | None
) -> ExpectedOutputs:
    with explain_missing_extra("Verifying with --images or --checkpoint", "train"):
        from cdpm.training.models.checkpoint import load_checkpoint
        from cdpm.training.models.reference import compute_reference_outputs

    checkpoint = load_checkpoint(path)
    if checkpoint.identity != model.manifest.identity:
        raise CdpmError(
            f"{quote_path(model.path)} was not exported from {quote_path(path)}: its fingerprint "
            f"is {model.manifest.identity}, and the checkpoint's is {checkpoint.identity}."
        )
    network = checkpoint.network()
    images = draw_reference_inputs(checkpoint.config.size) if images is None else images
    return {v: compute_reference_outputs(network, images, v) for v in network.views or (None,)}


def _compute_fp32_outputs(model: ModelArtifact, images: Pixels) -> ExpectedOutputs:
    """For a bundle without a checkpoint: its FP32 graph, which has passed the self-check."""
    outputs = {}
    for view in model.manifest.views or (None,):
        if not model.graphs("cpu", "fp32", "fused", view):
            raise CdpmError(
                f"{quote_path(model.path)} has no fp32 graph to compare with. Omit --images."
            )
        config = EngineConfig("openvino", "fp32", "fused", view=view)
        with closing(open_engine(model, config)) as engine:
            outputs[view] = {"images": images} | engine.run(ResizedCrops(images))
    return outputs
