"""Write a verified bundle of ONNX graphs, or the files for another runtime."""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path

from cdpm.cli.command import Report, add_model_argument, add_view_argument
from cdpm.cli.verification import describe_next_steps, read_sample_crops, tabulate_results
from cdpm.export.verify import VerificationResult, require_parity, verify_graphs
from cdpm.runtime.backends.registry import EngineOptions
from cdpm.runtime.bundle import ModelArtifact, open_bundle, open_model
from cdpm.runtime.errors import CdpmError, explain_missing_extra
from cdpm.runtime.manifest import MANIFEST_FILENAME, PRECISIONS, read_manifest
from cdpm.runtime.messages import quote_path

DEFAULT_OUTPUT_DIRECTORY = Path("bundle")
# DeepStream's tracker needs a calibration table for INT8; Triton's CUDA provider simulates Q/DQ.
TARGET_PRECISIONS = {
    "portable": ("fp32",),
    "triton": ("fp16", "fp32"),
    "deepstream": ("fp16", "fp32"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default for a bundle: ./bundle")
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        action="append",
        help="may be repeated (default: all three; fp16 for a server; fp32 for portable)",
    )
    parser.add_argument(
        "--calibrate",
        type=Path,
        metavar="IMAGES",
        help="take INT8's ranges from these crops, in place of those in the checkpoint",
    )
    parser.add_argument(
        "--mirror",
        action=argparse.BooleanOptionalAction,
        help="sum each crop's embedding with its mirror's. This changes the model's fingerprint",
    )
    parser.add_argument(
        "--target", type=str.lower, choices=["bundle", *TARGET_PRECISIONS], default="bundle"
    )
    add_view_argument(parser)
    parser.add_argument("--device", help="for deepstream: the tracker's GPU (default: cuda:0)")


def run(arguments: argparse.Namespace) -> Report:
    _check_arguments(arguments)
    model = open_model(arguments.model)
    if arguments.target == "bundle":
        directory = arguments.out or _get_default_directory(model, arguments.mirror)
        verification_results = _write_bundle(model, directory, arguments.precision, arguments)
        manifest, (report_fields, next_steps_text) = (
            read_manifest(directory),
            describe_next_steps(directory),
        )
    else:
        directory, report_fields, next_steps_text = arguments.out, {}, ""
        with tempfile.TemporaryDirectory() as temporary_directory:
            model, verification_results = _write_target(model, Path(temporary_directory), arguments)
        manifest = model.manifest
    records, table = tabulate_results(verification_results)
    report_fields |= {"out": directory, "identity": manifest.identity, "terms": manifest.terms}
    text = f"{table}\nWrote {quote_path(directory)}. {manifest.terms}\n\n{next_steps_text}".strip()
    return Report(report_fields | {"checks": records}, text)


def _check_arguments(arguments: argparse.Namespace) -> None:
    target, precisions = arguments.target, set(arguments.precision or ())
    if arguments.device is not None and target != "deepstream":
        raise CdpmError(f"--device {arguments.device} needs --target deepstream. Omit --device.")
    if target == "bundle":
        if arguments.view is not None:
            raise CdpmError(
                f"--view {arguments.view} needs a --target: a bundle contains every view of its "
                "model. Omit --view, and choose the view when you embed."
            )
    elif arguments.out is None:
        raise CdpmError(f"--target {target} needs --out DIR.")
    elif len(precisions) > 1 or precisions - set(TARGET_PRECISIONS[target]):
        raise CdpmError(
            f"--precision is {', '.join(sorted(precisions))}. "
            f"--target {target} takes one --precision: {' or '.join(TARGET_PRECISIONS[target])}."
        )


def _get_default_directory(model: ModelArtifact, mirror: bool | None) -> Path:
    """Without --out, never replace another model's bundle."""
    directory = DEFAULT_OUTPUT_DIRECTORY
    if (directory / MANIFEST_FILENAME).exists() and (
        mirror is not None or read_manifest(directory).identity != model.manifest.identity
    ):
        raise CdpmError(
            f"The default output directory ./{directory} contains another model. Give --out DIR."
        )
    return directory


def _write_bundle(
    model: ModelArtifact,
    directory: Path,
    precisions: list[str] | None,
    arguments: argparse.Namespace,
) -> list[VerificationResult]:
    """Trace the model's checkpoint if it has one and torch is installed, or convert its graphs."""
    images = read_sample_crops(arguments.calibrate, (model.manifest.height, model.manifest.width))
    if arguments.mirror is None and not (model.checkpoint and find_spec("torch")):
        from cdpm.export.conversion import convert_bundle

        return convert_bundle(model, directory, precisions, images)
    with explain_missing_extra("--mirror", "train"):
        from cdpm.export.bundling import export_bundle
        from cdpm.training.models.checkpoint import load_checkpoint

    model.require_checkpoint()
    checkpoint = load_checkpoint(arguments.model)
    if arguments.mirror is not None:
        checkpoint = checkpoint.with_settings(mirror=arguments.mirror)
    mappings = model.load_parent_mappings()
    return export_bundle(checkpoint, directory, precisions or PRECISIONS, images, mappings)


def _write_target(
    model: ModelArtifact, temporary_directory: Path, arguments: argparse.Namespace
) -> tuple[ModelArtifact, list[VerificationResult]]:
    """Write the target's files from a verified bundle: `model` itself if it has the graph."""
    from cdpm.export.targets import deepstream, portable, triton

    precision = (arguments.precision or TARGET_PRECISIONS[arguments.target])[0]
    view, model_views = arguments.view and arguments.view.lower(), model.manifest.views
    if view not in (model_views or (None,)):
        hint = (
            f"Give one of {', '.join(model_views)}."
            if model_views
            else "This model has no views: omit --view."
        )
        raise CdpmError(f"--view is {arguments.view}. {hint}")
    if (gpu_index := EngineOptions(device=arguments.device).list_devices()[0]) is None:
        raise CdpmError(f"--device is {arguments.device}. DeepStream needs a GPU: give cuda:N.")
    has_graph = model.graphs("any", precision, "fused", view)
    if has_graph and arguments.mirror is None and arguments.calibrate is None:
        verification_results = verify_graphs(model, precisions=[precision], layouts=["fused"])
        require_parity(verification_results, f"Nothing was exported from {quote_path(model.path)}")
    else:
        verification_results = _write_bundle(model, temporary_directory, [precision], arguments)
        model = open_bundle(temporary_directory)
    match arguments.target:
        case "portable":
            portable.export_portable(model, arguments.out, view)
        case "triton":
            triton.export_triton(model, arguments.out, precision, view)
        case _:
            deepstream.export_deepstream(model, arguments.out, precision, view, gpu_index)
    return model, verification_results
