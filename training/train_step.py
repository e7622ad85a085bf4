"""One stage's optimisation step, which a GPU replays as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed, nn

from cdpm.runtime.errors import CdpmError
from cdpm.training.devices import enable_autocast, get_autocast_dtype
from cdpm.training.objectives.base import Batch, Objective
from cdpm.training.optimizers import ALL_FROZEN_MESSAGE, StageOptimizer
from cdpm.training.recipe import Stage

GradientFunction = Callable[[Batch], dict[str, Tensor]]
"""Stores a batch's gradients in the optimizer, and returns its losses."""


class StageTrainer:
    def __init__(self, objective: Objective, stage: Stage) -> None:
        self.stage, self.device = stage, objective.network.pixel_mean.device
        uses_float16 = get_autocast_dtype(self.device) == torch.float16
        self._scaler = torch.GradScaler(self.device.type, enabled=uses_float16)
        self.optimizer = StageOptimizer(objective, stage, self._scaler)
        self.replay_graph: GradientFunction | None = None
        # In a view-specific network, each tower's batch size varies from step to step.
        self._is_capturable = not objective.network.views and not distributed.is_initialized()
        self._module: nn.Module = objective
        if distributed.is_initialized():
            self._module = nn.parallel.DistributedDataParallel(
                objective, find_unused_parameters=True
            )

    def prepare(self, batch: Batch) -> None:
        """On a GPU, select and compile the kernels for the shapes of `batch`, and capture them.

        Python takes longer to launch a step's kernels than a fast GPU takes to run them.
        """
        if self.device.type != "cuda":
            return
        if self._is_capturable:
            self.replay_graph = _capture_graph(self._compute_gradients, batch)
        else:
            self._compute_gradients(batch)

    def step(self, batch: Batch, stage_fraction: float) -> dict[str, Tensor]:
        """Update the weights. The returned losses are valid until the next step."""
        losses = (self.replay_graph or self._compute_gradients)(batch)
        self.optimizer.step(stage_fraction)
        return losses

    def _compute_gradients(self, batch: Batch) -> dict[str, Tensor]:
        with enable_autocast(self.device):
            losses: dict[str, Tensor] = self._module(batch, self.stage)
        total_loss = torch.stack(list(losses.values())).sum()
        if not total_loss.requires_grad:
            raise CdpmError(ALL_FROZEN_MESSAGE)
        self._scaler.scale(total_loss).backward()
        self.optimizer.collect_gradients()
        return {name: loss.detach() for name, loss in losses.items()}


def _capture_graph(compute_gradients: GradientFunction, example: Batch) -> GradientFunction:
    """Return `compute_gradients` as one CUDA graph, for batches with the shapes of `example`."""
    inputs = {name: value.clone() for name, value in vars(example).items() if value is not None}
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):  # Kernel selection and compilation cannot be captured.
            compute_gradients(example)
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        losses = compute_gradients(Batch(**inputs))

    def replay_graph(batch: Batch) -> dict[str, Tensor]:
        for name, static_input in inputs.items():
            static_input.copy_(getattr(batch, name))
        graph.replay()
        return losses

    return replay_graph
