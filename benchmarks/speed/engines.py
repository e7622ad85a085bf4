"""Timing one model on each back end, precision and layout that this machine has."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from cdpm.benchmarks.speed.stages import (
    compute_part_detection,
    create_stage_calls,
    split_into_stages,
)
from cdpm.benchmarks.speed.timing import Call, time_interleaved
from cdpm.runtime.backends.engine import EngineConfig
from cdpm.runtime.backends.registry import EngineOptions
from cdpm.runtime.bundle import open_model
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError, UnavailableError
from cdpm.runtime.files import StrPath
from cdpm.runtime.messages import quote_path
from cdpm.runtime.synthetic import draw_person

MAX_DISTINCT_CROPS = 64


def time_engines(
    model_path: StrPath, options: EngineOptions, batch_sizes: Sequence[int], seconds: float
) -> dict[str, Any]:
    """Time `Embedder.embed` on each engine that matches `options` and passes its self-check.

    Returns `timings` for each engine and batch size, the `fastest` engine for each batch size,
    each engine's row of `table_six`, and the reason for each engine that was `skipped`.
    """
    model = open_model(model_path)
    view = next(iter(model.manifest.views), None)
    crops = [
        np.asarray(draw_person(person, 0).image)
        for person in range(min(MAX_DISTINCT_CROPS, max(batch_sizes)))
    ]
    embedders, skipped = {}, {}
    with ExitStack() as stack:
        for config in options.list_configs(model, view):
            arguments = _get_embedder_arguments(config)
            try:
                embedder = Embedder(model_path, threads=options.threads, **arguments)
                embedders[config] = stack.enter_context(embedder)
            except UnavailableError as error:
                skipped[f"{config.backend} on {arguments['device']}"] = str(error)
            except CdpmError as error:
                skipped[str(config)] = str(error)
        if not embedders:
            raise CdpmError(
                " ".join(dict.fromkeys(skipped.values()))
                or f"{quote_path(model.path)} has no graph for backend={options.backend}, "
                f"precision={options.precision}, layout={options.layout} and "
                f"device={options.device or 'auto'}. Leave out one of these options."
            )
        # A key is an engine with a batch size, or with the name of a stage.
        calls: dict[tuple[EngineConfig, int | str], Call] = {
            (config, size): partial(
                embedder.embed, [crops[i % len(crops)] for i in range(size)], color="rgb", view=view
            )
            for config, embedder in embedders.items()
            for size in sorted({1, *batch_sizes})
        }
        for config in dict.fromkeys(replace(config, layout="split") for config in embedders):
            try:
                stage_calls = create_stage_calls(model, config, stack)
                calls |= {(config, stage): call for stage, call in stage_calls.items()}
            except CdpmError as error:
                skipped[f"part detection on {config}"] = str(error)
        times = time_interleaved(calls, seconds)

    table_six = []
    for config in embedders:
        stage_times = {
            stage: timing
            for (stage_config, stage), timing in times.items()
            if isinstance(stage, str) and stage_config == replace(config, layout="split")
        }
        part_detection = compute_part_detection(stage_times, config.layout)
        stages = split_into_stages(times[config, 1], part_detection)
        table_six.append(_get_embedder_arguments(config) | stages)
    return {
        "table_six": table_six,
        "timings": [
            _get_embedder_arguments(config) | {"batch": size} | asdict(timing)
            for (config, size), timing in times.items()
            if size in batch_sizes
        ],
        "fastest": {
            size: _get_embedder_arguments(min(embedders, key=lambda c: times[c, size].median))
            for size in batch_sizes
        },
        "skipped": skipped,
    }


def _get_embedder_arguments(config: EngineConfig) -> dict[str, Any]:
    return {
        "backend": config.backend,
        "precision": config.precision,
        "layout": config.layout,
        "device": "cpu" if config.gpu is None else f"cuda:{config.gpu}",
    }
