"""The training device, its precision and compiler, and the process group under `torchrun`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import torch
from torch import distributed, nn

from cdpm.runtime.backends.registry import EngineOptions
from cdpm.runtime.errors import CdpmError
from cdpm.training.models.backbone import Backbone
from cdpm.training.models.network import Network
from cdpm.training.models.vit import Vit


@contextmanager
def open_device(device_name: str | None) -> Iterator[torch.device]:
    """Yield this process's device. Under `torchrun`, also join the process group."""
    candidates = EngineOptions(device=device_name).list_devices()
    gpu_index = candidates[0] if torch.cuda.is_available() else candidates[-1]
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if gpu_index is not None:
        gpu_index = int(os.environ["LOCAL_RANK"]) if is_distributed else gpu_index
        if gpu_index >= torch.cuda.device_count():
            raise CdpmError(
                f"GPU {gpu_index} is not available: PyTorch detects {torch.cuda.device_count()} "
                "GPUs. Give --device cpu, or start fewer processes."
            )
        torch.cuda.set_device(gpu_index)
        torch.backends.cudnn.benchmark = True
    with ExitStack() as stack:
        if is_distributed:
            distributed.init_process_group("gloo" if gpu_index is None else "nccl")
            stack.callback(distributed.destroy_process_group)
        yield torch.device("cpu") if gpu_index is None else torch.device("cuda", gpu_index)


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_process_count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def wait_for_all_processes() -> None:
    """Keep the main process from writing to the output directory while another is reading it."""
    if distributed.is_initialized():
        distributed.barrier()


def broadcast_seconds(seconds: float, device: torch.device) -> float:
    """Return the main process's `seconds`, so that all processes follow one schedule."""
    if not distributed.is_initialized():
        return seconds
    value = torch.tensor(seconds, device=device)
    distributed.broadcast(value, 0)
    return float(value)


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that `device` supports natively, if there is one."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None


def enable_autocast(device: torch.device) -> torch.autocast:
    dtype = get_autocast_dtype(device)
    # The cache of cast weights would not outlive a CUDA graph capture.
    return torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False)


def check_compile_support(device: torch.device) -> None:
    if device.type != "cuda" or not find_spec("triton"):
        raise CdpmError(
            f"--compile needs a GPU and the triton package, and the device is {device}. Omit "
            "--compile."
        )


@contextmanager
def compile_backbones(networks: Iterable[Network]) -> Iterator[None]:
    """Run the ResNets and the transformer blocks of `networks` through `torch.compile`."""
    modules: list[nn.Module] = []
    for network in networks:
        modules += [module for module in network.modules() if isinstance(module, Backbone)]
        modules += network.backbone.blocks if isinstance(network, Vit) else []
    for module in modules:
        vars(module)["forward"] = torch.compile(module.forward, dynamic=False)
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]
