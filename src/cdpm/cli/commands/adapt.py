"""Adapt a model to your cameras, from a tracker's unlabelled crops.

It fits a last layer, checks it on held-out tracks, and writes a verified bundle. Run again after an
interruption, it reuses the embeddings that it has computed.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

import numpy as np

from cdpm.cli.command import Report, format_table
from cdpm.runtime.bundle import ModelArtifact, open_model
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.mapping import chain_mappings, fit_embedding_mapping
from cdpm.runtime.linear_algebra import l2_normalize
from cdpm.runtime.messages import format_command, quote_path
from cdpm.training.adaptation.adapt import FALSE_MATCH_RATE, Adaptation, adapt_to_tracks
from cdpm.training.adaptation.track_directory import embed_tracks, list_tracks, open_embedding_cache

EXTRA = "onnx"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", required=True, type=Path, metavar="DIR", help="DIR/<camera>/<track>/*.jpg"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="BUNDLE")
    parser.add_argument("--model", help="the bundle to adapt (default: the default model)")


def run(arguments: argparse.Namespace) -> Report:
    from cdpm.export.conversion import convert_bundle, project_bundle
    from cdpm.export.writer import list_bundle_files

    parent, output_directory = open_model(arguments.model), arguments.out
    _check_parent(parent, output_directory)
    replaced = open_model(output_directory) if list_bundle_files(output_directory) else None
    track_files = list_tracks(arguments.data)
    with open_embedding_cache(output_directory / ".adapt-cache") as cache_directory:
        tracks = embed_tracks(track_files, parent, cache_directory)
        adaptation = adapt_to_tracks(tracks)
        if (projection := adaptation.projection) is None:
            if replaced and replaced.manifest.identity != parent.manifest.identity:
                raise CdpmError(
                    "Adaptation did not improve the model, so the bundle in --out "
                    f"{quote_path(output_directory)} was kept."
                )
            convert_bundle(parent, output_directory)
        else:
            mappings = {}
            if replaced and not replaced.manifest.views:  # Its galleries must be able to follow.
                mapping = fit_embedding_mapping(
                    embed_tracks(track_files, replaced, cache_directory).embeddings,
                    l2_normalize(tracks.embeddings @ projection),
                )
                mappings = _chain_mappings(replaced, mapping)
            # The new layer is itself the exact mapping from the parent's embeddings.
            mappings |= _chain_mappings(parent, projection)
            bias = np.zeros(len(projection))
            project_bundle(parent, projection, bias, output_directory, mappings)
    manifest = open_model(output_directory).manifest
    data = {
        "out": output_directory,
        "identity": manifest.identity,
        "terms": manifest.terms,
        "adapted": projection is not None,
        "camera_count": len(tracks.camera_means),
        "track_count": len(tracks),
        "crop_count": len(tracks.embeddings),
    } | {name: value for name, value in asdict(adaptation).items() if name != "projection"}
    summary = (
        f"{data['crop_count']} crops of {len(tracks)} tracks in {data['camera_count']} cameras "
        f"seem to show {adaptation.person_count} people, {adaptation.cross_camera_person_count} "
        f"of them in several cameras. {adaptation.switch_count} switches of person were cut."
    )
    return Report(data, "\n\n".join([summary, *_describe(adaptation, output_directory)]))


def _chain_mappings(model: ModelArtifact, mapping: np.ndarray) -> dict[str, np.ndarray]:
    return chain_mappings(model.manifest.identity, mapping, model.load_parent_mappings())


def _check_parent(parent: ModelArtifact, output_directory: Path) -> None:
    if not parent.manifest.graphs:
        command = format_command("cdpm", "export", parent.path, "--out", "bundle")
        raise CdpmError(f"--model is a checkpoint. Make a bundle of it first: {command}")
    if parent.manifest.views:
        raise CdpmError(
            f"--model {quote_path(parent.path)} has a network for each of the views "
            f"{', '.join(parent.manifest.views)}. Give a model with one network for all cameras."
        )
    if output_directory.resolve() == parent.path.resolve():
        raise CdpmError(
            f"--out {quote_path(output_directory)} would replace --model. Give another directory."
        )


def _describe(adaptation: Adaptation, output_directory: Path) -> list[str]:
    before, after = adaptation.before, adaptation.after
    rows = [
        (name, f"{old:.1f}", f"{new:.1f}")
        for name, old, new in (
            ("across cameras", before.across_cameras, after.across_cameras),
            ("within a camera", before.within_camera, after.within_camera),
        )
        if old is not None and new is not None
    ]
    impostors = (
        "that were on screen together"
        if adaptation.impostors_are_simultaneous
        else "that look like different people (a tracks.csv would tell which surely are)"
    )
    bundle = quote_path(output_directory)
    return [
        format_table(["mAP on held-out tracks, by inferred links", "before", "after"], rows),
        f"Threshold for comparing two tracks' means: {adaptation.threshold:.3f}. It accepts "
        f"{FALSE_MATCH_RATE:.0%} of {adaptation.impostor_pair_count} held-out pairs of tracks "
        f"{impostors}.",
        f"Adaptation did not improve the model, so {bundle} holds it unchanged."
        if adaptation.projection is None
        else f"Wrote {bundle}. Move a gallery to it with:\n"
        f"  cdpm index --rebuild --model {bundle} --gallery people.db",
    ]
