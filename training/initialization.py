"""The initial weights of a run."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.messages import quote_path
from cdpm.training.models.cdpm_net import Cdpm
from cdpm.training.models.checkpoint import Tensors
from cdpm.training.models.network import Network
from cdpm.training.models.vit import Vit


def load_pretrained_backbone(network: Network, source: str) -> None:
    """Load torchvision's or timm's weights from a file or from the Hugging Face hub."""
    backbone_name = getattr(network.config, "backbone", "")
    source = source.replace("{backbone}", backbone_name.replace("resnet10", "resnet18"))
    path = Path(source).expanduser()
    if not path.exists():
        if path.suffix in (".safetensors", ".pth", ".pt", ".bin") or source.count("/") != 1:
            raise CdpmError(f"--pretrained {quote_path(source)} does not exist. Check the path.")
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(source, "model.safetensors"))
        except Exception as error:  # The client raises its own errors, and its transport's.
            raise CdpmError(
                f"Cannot download {source} from Hugging Face ({type(error).__name__}). "
                "Give --pretrained a safetensors file, or none."
            ) from error
    try:
        tensors = load_file(path)
    except (SafetensorError, OSError) as error:
        raise CdpmError(
            f"{quote_path(path)} is not a safetensors file ({error}). Pickles are never loaded: "
            "convert the --pretrained file."
        ) from error
    if isinstance(network, Vit):
        from timm.models.vision_transformer import checkpoint_filter_fn

        try:  # Resamples the position embedding to `patch_grid`.
            tensors = checkpoint_filter_fn(tensors, network.backbone)
        except RuntimeError as error:
            raise _create_mismatch_error(source, "pos_embed") from error
    load_weights(network, {f"backbone.{name}": value for name, value in tensors.items()}, source)


def load_weights(network: Network, tensors: Tensors, source: str) -> bool:
    """Load the tensors that `network` has, and return whether they cover all its layers.

    The backbones must be the same, except for narrower blocks and new instance norms. A resnet10
    has no published weights, so it takes the first block of each layer of a deeper ResNet.
    """
    expected_tensors = network.state_dict()
    tensors = prune_channels(tensors, network)
    common_tensors = {name: value for name, value in tensors.items() if name in expected_tensors}
    mismatches = [
        name
        for name, value in common_tensors.items()
        if value.shape != expected_tensors[name].shape
    ]
    mismatches += [
        name
        for name in expected_tensors
        if name.startswith("backbone.")
        and not (name in common_tensors or "num_batches" in name or "instance_norms" in name)
    ]
    if not (isinstance(network, Cdpm) and network.config.backbone == "resnet10"):
        block_prefixes = ("backbone.layer", "backbone.blocks", "backbone.instance_norms")
        mismatches += [
            n for n in tensors if n.startswith(block_prefixes) and n not in expected_tensors
        ]
    if mismatches or not common_tensors:
        raise _create_mismatch_error(source, (mismatches or list(expected_tensors))[0])
    network.load_state_dict(common_tensors, strict=False)
    return len(common_tensors) == len(expected_tensors)


def _create_mismatch_error(source: str, tensor_name: str) -> CdpmError:
    return CdpmError(
        f"{source} does not match the recipe's model at tensor {tensor_name}. Set the recipe's "
        "model.backbone and other [model] keys to those of the weights."
    )


def prune_channels(tensors: Tensors, network: Network) -> Tensors:
    """For each block that is narrower in `network`, keep the channels with the largest effect."""
    pruned_tensors = dict(tensors)
    for name, expected_tensor in network.state_dict().items():
        block = name.removesuffix("conv2.weight")
        scale, kernel = tensors.get(f"{block}bn1.weight"), tensors.get(name)
        if scale is None or kernel is None:
            continue
        if len(kernel) != len(expected_tensor) or len(scale) <= expected_tensor.shape[1]:
            continue
        importance = scale.float().abs() * kernel.float().square().sum((0, 2, 3)).sqrt()
        channels = importance.topk(expected_tensor.shape[1]).indices.sort().values
        pruned_tensors[name] = kernel[:, channels]
        for key, value in tensors.items():
            if key.startswith((f"{block}conv1.", f"{block}bn1.")) and value.ndim:
                pruned_tensors[key] = value[channels]
    return pruned_tensors
