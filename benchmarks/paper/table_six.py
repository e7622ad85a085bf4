"""The paper's Table VI on this machine: PCB, MGN and CDPM, with ResNet-50 backbones."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cdpm.benchmarks.paper.quoted_results import TABLE_SIX
from cdpm.benchmarks.speed.scenes import draw_crops
from cdpm.benchmarks.speed.stages import split_into_stages
from cdpm.benchmarks.speed.timing import Call, measure_startup, time_interleaved
from cdpm.benchmarks.speed.untrained import HEADLESS, MODELS, export_method, export_untrained_bundle
from cdpm.runtime.backends.registry import BACKENDS, EngineOptions
from cdpm.runtime.bundle import open_model
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import UnavailableError
from cdpm.training.models.config import ModelConfig
from cdpm.training.models.registry import build_network
from cdpm.training.objectives.base import Batch
from cdpm.training.objectives.registry import build_objective
from cdpm.training.recipe import Loss, Stage
from cdpm.training.train_step import StageTrainer

MARKET_IDENTITY_COUNT = 751


def measure_table_six(
    seconds: float, threads: int | None, backend: str, precision: str = "auto", layout: str = "auto"
) -> dict[str, Any]:
    """Return the rows of each of the `engines`, why any is `absent`, and the `paper`'s rows."""
    # The torch back end needs no graphs, and exporting them takes minutes.
    model_paths = {
        name: export_untrained_bundle(config, ()) if backend == "torch" else export_method(name)
        for name, config in MODELS.items()
    }
    engines: dict[str, Any] = {}
    absent = {}
    for name in reversed(BACKENDS) if backend == "auto" else [backend]:
        precision_by_title = {name: precision}
        if name == "torch" and precision == "auto":  # The paper timed it in FP32.
            precision_by_title = {name: "fp32"}
            if torch.cuda.is_available():
                precision_by_title["torch in FP16"] = "fp16"
        if not any(
            EngineOptions(name, precision).list_configs(open_model(model_paths["CDPM"]), None)
        ):
            absent[name] = "Table VI's graphs are INT8, and also FP16 where PyTorch sees a GPU."
            continue
        try:
            for title, engine_precision in precision_by_title.items():
                options = {"backend": name, "precision": engine_precision, "threads": threads}
                engines[title] = _time_inference(model_paths, options, layout, seconds)
        except UnavailableError as error:
            absent[name] = str(error)
    if "torch" in engines:
        for name, milliseconds in _time_training(seconds).items():
            engines["torch"]["rows"][name]["train"] = milliseconds
    return {"engines": engines, "absent": absent, "paper": TABLE_SIX}


def _time_inference(
    model_paths: dict[str, Path], options: dict[str, Any], cdpm_layout: str, seconds: float
) -> dict[str, Any]:
    crop = draw_crops(MODELS["CDPM"].size, 1)
    # Only a model with a vertical head has a split layout.
    arguments: dict[str, Any] = {
        name: options | {"model": path} for name, path in model_paths.items()
    }
    arguments["CDPM"]["layout"] = cdpm_layout
    with ExitStack() as stack:
        embedders = {name: stack.enter_context(Embedder(**arguments[name])) for name in arguments}
        calls = {name: partial(each.embed, crop, color="rgb") for name, each in embedders.items()}
        times = time_interleaved(calls, seconds)
    part_detection = max(0.0, times["CDPM"].median - times.pop(HEADLESS).median)
    rows = {}
    for name, timing in times.items():
        startup_seconds, peak_megabytes = measure_startup(**arguments[name])
        rows[name] = split_into_stages(timing, part_detection if name == "CDPM" else None) | {
            "first_vector_seconds": startup_seconds,
            "peak_megabytes": peak_megabytes,
            "precision": embedders[name].precision,
            "layout": embedders[name].layout,
        }
    return {"device": embedders["CDPM"].device, "rows": rows}


def _time_training(seconds: float) -> dict[str, float]:
    """Return the milliseconds per image of a whole step: forward, backward and the optimizer."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # The three models' CUDA graphs each keep their own activations.
    batch_size = 48 if device.type == "cuda" and torch.cuda.mem_get_info()[0] > 24e9 else 8
    crops = torch.tensor(draw_crops(MODELS["CDPM"].size, batch_size), device=device)
    labels = torch.arange(batch_size, device=device) // 2
    boundaries = torch.tensor([[0.1, 0.9]] * batch_size, device=device)
    batch = Batch(crops.permute(0, 3, 1, 2).float(), labels, labels * 0, boundaries, labels >= 0)

    def create_step(config: ModelConfig) -> Call:
        network = build_network(config)
        objective = build_objective(network, Loss(), MARKET_IDENTITY_COUNT).to(device)
        stepper = StageTrainer(objective, Stage(epochs=1, lr=1e-4))
        stepper.prepare(batch)
        return lambda: float(stepper.step(batch, 0)["identity"])

    steps = {name: create_step(config) for name, config in MODELS.items() if name != HEADLESS}
    times = time_interleaved(steps, seconds)
    return {name: timing.median / batch_size for name, timing in times.items()}
