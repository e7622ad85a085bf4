"""The detection of a run that has diverged."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cdpm.runtime.errors import CdpmError
from cdpm.training.models.network import Network


class DivergenceError(CdpmError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Training diverged: {reason}. No model was written. Lower the recipe's `lr`."
        )


def check_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise DivergenceError(f"{name} is not finite")


@torch.no_grad()
def check_network(network: Network, crops: Tensor) -> None:
    """Finite weights can still overflow in a checkpoint's FP16, or in a forward pass."""
    weights = network.state_dict()
    check_finite(
        {name: value.half() if value.ndim > 1 else value for name, value in weights.items()}
    )
    for view in network.views or (None,):
        outputs = network.eval().select_view(view)(crops)
        check_finite({f"the output {name}": value for name, value in outputs.items()})
        check_finite({"the embeddings' norm": outputs["raw_vectors"].square().sum()})
