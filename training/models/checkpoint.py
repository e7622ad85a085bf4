"""A checkpoint: one safetensors file with a network's weights and all that serving needs.

The format stores a ResNet's kernels transposed, as the exported graphs read them from this file.
They are square, so loading `tensors` into a network without `get_state_dict` raises no error.
"""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from cdpm.runtime.bundle import CHECKPOINT_FILENAME, open_bundle, resolve_model_path
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import StrPath, write_atomically
from cdpm.runtime.messages import quote_path
from cdpm.training.models.config import CdpmConfig, MgnConfig, ModelConfig, NetworkConfig
from cdpm.training.models.network import Network
from cdpm.training.models.registry import build_network

VERSION = 1
Ranges = dict[str, tuple[float, float]]
"""The range of each layer's input (`name:in`) and output (`name:out`), for INT8."""
Tensors = dict[str, torch.Tensor]


def is_stored_transposed(config: NetworkConfig, name: str) -> bool:
    """Whether the 4-D tensor under the `state_dict` key `name` has its last two axes swapped."""
    prefixes = ("backbone.", "attention.", "trunk.", "tails.")
    return isinstance(config, CdpmConfig | MgnConfig) and name.startswith(prefixes)


def transpose_stored_kernels(config: NetworkConfig, tensors: Tensors) -> Tensors:
    """Convert a `state_dict` to the stored layout, or back. The results are views."""
    return {
        name: tensor.mT if tensor.ndim == 4 and is_stored_transposed(config, name) else tensor
        for name, tensor in tensors.items()
    }


class _Header(msgspec.Struct, omit_defaults=True):
    version: int
    identity: str
    architecture: str
    terms: str
    trained_on: tuple[str, ...]
    ranges: Ranges
    trained_crops: str = ""


@dataclass(frozen=True)
class Checkpoint:
    architecture: str
    """The config as JSON. It stays as written, so that new keys never change a fingerprint."""
    tensors: Tensors
    """The weights in the stored layout."""
    terms: str
    trained_on: tuple[str, ...] = ()
    """Data sets and splits, so that an evaluation can detect identities seen in training."""
    ranges: Ranges = field(default_factory=dict)
    trained_crops: str = ""
    """Digests of the training files: see `runtime/evaluation/provenance.py`."""

    @classmethod
    def of(
        cls, network: Network, terms: str, trained_on: tuple[str, ...] = (), trained_crops: str = ""
    ) -> "Checkpoint":
        """Kernels are rounded to FP16: half the size, and one copy serves every float graph."""
        tensors = transpose_stored_kernels(network.config, network.state_dict())
        for name, tensor in tensors.items():
            dtype = torch.float16 if tensor.ndim > 1 else tensor.dtype
            tensors[name] = tensor.to("cpu", dtype, copy=True).contiguous()
        architecture = _encode_architecture(network.config)
        return cls(architecture, tensors, terms, trained_on, trained_crops=trained_crops)

    @cached_property
    def config(self) -> ModelConfig:
        config: ModelConfig = msgspec.json.decode(self.architecture, type=ModelConfig)
        return config

    @cached_property
    def identity(self) -> str:
        """The model's fingerprint: a hash of `architecture` and `tensors`."""
        digest = hashlib.sha256(self.architecture.encode())
        for name, value in sorted(self.tensors.items()):
            digest.update(name.encode())
            digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:32]

    def get_state_dict(self) -> Tensors:
        """Return the weights in a network's layout."""
        return transpose_stored_kernels(self.config, self.tensors)

    def network(self) -> Network:
        """Build the network in FP32 on the CPU, in eval mode."""
        network = build_network(self.config)
        network.load_state_dict(self.get_state_dict())
        return network.eval().requires_grad_(False)

    def with_settings(self, **changes: object) -> "Checkpoint":
        """The same weights under other settings: another model, with another fingerprint."""
        config = msgspec.structs.replace(self.config, **changes)
        if config == self.config:
            return self
        return replace(self, architecture=_encode_architecture(config))

    def to_bytes(self) -> bytes:
        header = _Header(
            VERSION,
            self.identity,
            self.architecture,
            self.terms,
            self.trained_on,
            self.ranges,
            self.trained_crops,
        )
        return save(self.tensors, {"cdpm": msgspec.json.encode(header).decode()})

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(self.to_bytes())


def _encode_architecture(config: NetworkConfig) -> str:
    """An unset key is left out, so that adding one to the config changes no fingerprint."""
    settings = {k: v for k, v in msgspec.to_builtins(config).items() if v is not None}
    return msgspec.json.encode(settings).decode()


def load_checkpoint(model: StrPath | None) -> Checkpoint:
    """Read a checkpoint file, a bundle's own checkpoint, or with `None` the default model's."""
    path = resolve_model_path(model)
    if path.is_dir():
        return _load_from_bundle(path)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "cdpm" not in metadata:
                raise CdpmError(
                    f"{quote_path(path)} is not a cdpm checkpoint: its metadata has no `cdpm` key. "
                    "Give a file that cdpm train wrote."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        fields = json.loads(metadata["cdpm"])
        if fields["version"] != VERSION:
            raise CdpmError(
                f"Checkpoint {quote_path(path)} has format version {fields['version']}, and this "
                "cdpm reads "
                f"version {VERSION}. Upgrade cdpm."
            )
        header = msgspec.convert(fields, _Header)
        checkpoint = Checkpoint(
            header.architecture,
            tensors,
            header.terms,
            header.trained_on,
            header.ranges,
            header.trained_crops,
        )
        if checkpoint.identity != header.identity:
            raise ValueError("its contents do not match its fingerprint")
        with torch.device("meta"):
            expected_tensors = build_network(checkpoint.config).state_dict()
        if {k: v.shape for k, v in expected_tensors.items()} != {
            k: v.shape for k, v in tensors.items()
        }:
            raise ValueError("its tensor shapes do not match its architecture")
    except (
        SafetensorError,
        OSError,
        KeyError,
        TypeError,
        ValueError,
        msgspec.DecodeError,
    ) as error:
        raise CdpmError(
            f"{quote_path(path)} is damaged, or is not a safetensors checkpoint ({error}). Copy or "
            "train it again."
        ) from error
    return checkpoint


def _load_from_bundle(directory: Path) -> Checkpoint:
    """`directory` may also hold the checkpoint of a training run that has continued."""
    exported_path = open_bundle(directory).require_checkpoint()
    trained_path = directory / CHECKPOINT_FILENAME
    exported_checkpoint = load_checkpoint(exported_path)
    if trained_path.exists():
        trained_checkpoint = load_checkpoint(trained_path).with_settings(
            mirror=exported_checkpoint.config.mirror
        )
        if trained_checkpoint.identity != exported_checkpoint.identity:
            raise CdpmError(
                f"{quote_path(directory)} holds two models. Give {quote_path(trained_path)} for "
                "the trained one, or "
                f"{quote_path(exported_path)} for the one that was exported there."
            )
    return exported_checkpoint
