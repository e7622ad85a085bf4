"""The parameters that a stage trains, and their optimizers."""

import re
from collections import defaultdict
from fnmatch import fnmatch
from typing import NamedTuple

import torch
from torch import Tensor

from cdpm.runtime.errors import CdpmError
from cdpm.training.models.vit import Vit
from cdpm.training.objectives.base import Objective
from cdpm.training.recipe import Stage
from cdpm.training.schedule import compute_lr_factor

OptimizerState = dict[str, dict[str, Tensor]]
"""The optimizers' tensors, by parameter name."""
ALL_FROZEN_MESSAGE = (
    "A recipe stage freezes every layer that it uses. Remove a pattern from its `frozen` list."
)
_MUON_PARAMETER = re.compile(r"network\.backbone\.layer\d\..*weight")


class GroupSettings(NamedTuple):
    uses_muon: bool
    peak_lr: float
    weight_decay: float


def freeze_layers(objective: Objective, patterns: tuple[str, ...]) -> None:
    """Train all layers but those that match `patterns`, whose batch norms use their statistics."""
    network = objective.network
    objective.train().requires_grad_(True)
    for pattern in patterns:
        layers = [layer for name, layer in network.named_modules() if fnmatch(name, pattern)]
        if pattern == "classifiers":
            for parameter in objective.parameters(recurse=False):
                parameter.requires_grad_(False)
        elif not layers:
            names = ", ".join(name for name, _ in network.named_children())
            raise CdpmError(f"The `frozen` pattern {pattern!r} matches no layer. Layers: {names}.")
        for layer in layers:
            layer.eval().requires_grad_(False)


def group_parameters(
    objective: Objective, stage: Stage, decay_classifier_biases: bool = False
) -> dict[GroupSettings, list[str]]:
    """Freeze the layers that `stage` names, and group the names of the other parameters."""
    freeze_layers(objective, stage.frozen)
    groups = defaultdict(list)
    for name, parameter in objective.named_parameters():
        if not parameter.requires_grad:
            continue
        peak_lr = stage.lr
        if name.startswith("network.backbone."):
            decay_factor = stage.layer_decay ** _count_later_blocks(objective, name)
            peak_lr = (stage.backbone_lr or stage.lr) * decay_factor
        is_block_kernel = parameter.ndim == 4 and _MUON_PARAMETER.match(name) is not None
        uses_muon = stage.optimizer == "muon" and is_block_kernel
        # CDPM's classifier biases are 3-D, so that they broadcast over the batch.
        has_decay = parameter.ndim > 1 and (name != "biases" or decay_classifier_biases)
        weight_decay = stage.weight_decay if has_decay else 0.0
        groups[GroupSettings(uses_muon, peak_lr, weight_decay)].append(name)
    if not groups:
        raise CdpmError(ALL_FROZEN_MESSAGE)
    return groups


def _count_later_blocks(objective: Objective, parameter_name: str) -> int:
    """Return the number of transformer blocks after a backbone parameter; 0 in a ResNet."""
    if not isinstance(network := objective.network, Vit):
        return 0
    module_name, *path = parameter_name.removeprefix("network.backbone.").split(".")
    if module_name == "blocks":
        return len(network.backbone.blocks) - 1 - int(path[0])
    return len(network.backbone.blocks) if module_name.endswith(("_embed", "_token")) else 0


class StageOptimizer:
    """Updates the parameters through contiguous views.

    Fused optimizers copy every channels-last tensor, and Muon accepts only matrices.
    """

    def __init__(self, objective: Objective, stage: Stage, scaler: torch.GradScaler) -> None:
        self._stage, self._scaler = stage, scaler
        self._parameters = dict(objective.named_parameters())
        self._views: dict[str, Tensor] = {}
        groups: dict[bool, list[dict[str, object]]] = {False: [], True: []}
        for (uses_muon, peak_lr, weight_decay), names in group_parameters(objective, stage).items():
            for name in names:
                view = _permute_to_memory_order(self._parameters[name].detach())
                self._views[name] = view.view(len(view), -1) if uses_muon else view
            views = [self._views[name] for name in names]
            group = {"params": views, "peak_lr": peak_lr, "weight_decay": weight_decay}
            groups[uses_muon].append(group)
        self._optimizers: list[torch.optim.Optimizer] = []
        if groups[True]:  # Scaled to use AdamW's learning rates (Liu et al., 2025).
            self._optimizers.append(torch.optim.Muon(groups[True], adjust_lr_fn="match_rms_adamw"))
        if stage.optimizer == "sgd":
            self._optimizers.append(sgd := torch.optim.SGD(groups[False], momentum=0.9, fused=True))
            # SGD's own buffers stay uninitialised if an FP16 overflow skips the first step.
            for view in self._views.values():
                sgd.state[view]["momentum_buffer"] = torch.zeros_like(view)
        elif groups[False]:
            betas = (0.9, stage.beta2)
            self._optimizers.append(torch.optim.AdamW(groups[False], betas=betas, fused=True))

    def collect_gradients(self) -> None:
        """Move the parameters' gradients to the views."""
        for name, view in self._views.items():
            parameter = self._parameters[name]
            gradient, view.grad, parameter.grad = parameter.grad, None, None
            if gradient is not None:
                view.grad = _permute_to_memory_order(gradient).contiguous().view_as(view)

    def step(self, stage_fraction: float) -> None:
        if self._stage.clip_norm is not None:
            for optimizer in self._optimizers:
                self._scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self._views.values(), self._stage.clip_norm)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * compute_lr_factor(self._stage, stage_fraction)
            self._scaler.step(optimizer)
        self._scaler.update()

    def get_state(self) -> OptimizerState:
        states = {
            view: state for optimizer in self._optimizers for view, state in optimizer.state.items()
        }
        return {name: states[view] for name, view in self._views.items() if view in states}

    def load_state(self, state: OptimizerState) -> None:
        names = {view: name for name, view in self._views.items()}
        for optimizer in self._optimizers:
            for view in (view for group in optimizer.param_groups for view in group["params"]):
                for key, tensor in state.get(names[view], {}).items():
                    optimizer.state[view][key] = tensor.to(view.device).contiguous()


def _permute_to_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor
