"""Table VI's split into part detection and feature extraction, for any bundle and without torch."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from cdpm.benchmarks.speed.graph_pruning import prune_to_output
from cdpm.benchmarks.speed.scenes import draw_crops
from cdpm.benchmarks.speed.timing import Call, Timing
from cdpm.runtime.backends.engine import EngineConfig
from cdpm.runtime.backends.registry import load_engine, select_graphs
from cdpm.runtime.bundle import ModelArtifact
from cdpm.runtime.manifest import GraphSpec
from cdpm.runtime.preprocess.crops import ResizedCrops


def create_stage_calls(
    model: ModelArtifact, config: EngineConfig, stack: ExitStack
) -> dict[str, Call]:
    """Return calls for one crop's "trunk", its "backbone" alone, and its window "selection".

    They are valid until `stack` closes. There are none if `config` has no trunk graph.
    """
    selection = model.manifest.selection
    graphs = select_graphs(model, replace(config, layout="split"))
    if selection is None or not graphs:
        return {}
    directory = Path(stack.enter_context(TemporaryDirectory()))
    variants = {
        "trunk": (model, graphs[0]),
        "backbone": (replace(model, path=directory), _write_backbone(model, graphs[0], directory)),
    }
    outputs = model.load_reference_outputs(config.view)
    calls: dict[str, Call] = {
        "selection": partial(
            selection.select_windows, outputs["scores"][:1], outputs["offsets"][:1]
        )
    }
    crops = ResizedCrops(draw_crops((model.manifest.height, model.manifest.width), 1))
    for name, (artifact, graph) in variants.items():
        # In the fused layout, an engine runs one graph and nothing after it.
        engine = load_engine(artifact, replace(config, layout="fused"), [graph])
        calls[name] = partial(stack.enter_context(closing(engine)).run, crops)
    return calls


def compute_part_detection(stage_times: Mapping[str, Timing], layout: str) -> float | None:
    """Return the milliseconds of the vertical head, and of the selection if the host runs it."""
    if not stage_times:
        return None
    head_time = max(0.0, stage_times["trunk"].median - stage_times["backbone"].median)
    return head_time + (stage_times["selection"].median if layout == "split" else 0)


def split_into_stages(total: Timing, part_detection: float | None) -> dict[str, float | None]:
    """Return Table VI's columns in milliseconds. The backbone counts as feature extraction."""
    return {
        "train": None,
        "part_detection": part_detection,
        "feature_extraction": total.median - (part_detection or 0),
        "total": total.median,
        "p99": total.p99,
        "calls": total.calls,
    }


def _write_backbone(model: ModelArtifact, trunk: GraphSpec, directory: Path) -> GraphSpec:
    """Write `trunk` without its vertical head into `directory`, with the weights that it reads."""
    backbone = msgspec.structs.replace(
        trunk, file=f"backbone-{trunk.file}", outputs={"features": trunk.outputs["features"]}
    )
    graph = prune_to_output((model.path / trunk.file).read_bytes(), "features")
    (directory / backbone.file).write_bytes(graph)
    for filename in model.manifest.files:
        if filename.encode() in graph:
            shutil.copyfile(model.path / filename, directory / filename)
    return backbone
