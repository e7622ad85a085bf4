"""The architecture settings of each network, which a checkpoint stores with its weights."""

from typing import Annotated, Literal, NoReturn, cast

import msgspec

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.selection import Selection

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Side = Annotated[int, msgspec.Meta(ge=16, le=1024)]
Width = Annotated[int, msgspec.Meta(ge=1, le=4096)]
PartCount = Annotated[int, msgspec.Meta(ge=1, le=16)]
PatchCount = Annotated[int, msgspec.Meta(ge=2, le=64)]
STRIDE = 16
MAX_VIEW_COUNT = 16
MAX_GAIN = 32.0


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of a recipe or a checkpoint. A misspelt key is an error, never a default."""


class NetworkConfig(Settings, frozen=True, kw_only=True, tag_field="kind"):
    """The settings of every network. Its input is (pixel / 255 - mean) / std."""

    height: Side
    """Input height, in pixels."""
    width: Side
    """Input width, in pixels."""
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """Mean of each RGB channel, from 0 to 1."""
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    """Standard deviation of each RGB channel, from 0 to 1."""
    mirror: bool = False
    """Serve the sum of the embeddings of a crop and of its mirror image."""

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    def resolve_for_dataset(
        self, cameras: tuple[str, ...], threshold: float | None
    ) -> "ModelConfig":
        """Return the settings for a data set with these `cameras` and, optionally, its own T."""
        return cast("ModelConfig", self)


class CdpmConfig(NetworkConfig, frozen=True, kw_only=True, tag="cdpm"):
    """Every model in the CDPM paper. The defaults are CDPM itself."""

    height: Side = 384
    """Input height, in pixels."""
    width: Side = 128
    """Input width, in pixels."""
    backbone: Literal["resnet10", "resnet18", "resnet34", "resnet50"] = "resnet50"
    """The ResNet, whose last stride is 1."""
    block_widths: tuple[Width, Width, Width, Width] | None = None
    """Channels inside the blocks of each of the backbone's four layers, if fewer than ResNet's."""
    parts: PartCount = 6
    """K, the number of parts."""
    part_dim: Width = 512
    """Length of each part's embedding."""
    part_relu: bool = True
    """Apply a ReLU to each part's embedding, as the paper does."""
    head_dim: Width = 512
    """Width of the 1x1 convolutions in the vertical head."""
    vertical: Literal["none", "parts", "global"] = "parts"
    """What the vertical head locates: nothing, each part, or the body, to divide uniformly."""
    horizontal: Literal["none", "parts", "global"] = "parts"
    """Where SCA attends: nowhere, in each part's window, or once over the whole map."""
    regressors_share: Literal["nothing", "classifier", "features"] = "nothing"
    """Whose 1x1 convolution the regressors use: Variants 1 and 2 of Table V."""
    plain_regressors: bool | None = None
    """Leave out the regressors' channel attention, which is half of the vertical head's time."""
    granularities: Annotated[tuple[PartCount, ...], msgspec.Meta(max_length=4)] = ()
    """Further values of K, placed from the K located parts (section III-F)."""
    holistic: bool = False
    """Add a branch for the whole map, with a triplet loss (section III-F)."""
    skip: Annotated[float, msgspec.Meta(gt=0, le=MAX_GAIN)] | None = None
    """Each part also reads layer 3, times this gain. A recipe's `fit_skip` sets it."""
    unit_parts: bool | None = None
    """Serve every part at the same length, so that none outweighs the others in a cosine."""
    visible_parts: bool | None = None
    """Weight each part by its visibility, so that a part outside the box does not count."""
    instance_norm: bool | None = None
    """Instance-normalise half of the channels after the stem, layer 1 and layer 2."""
    threshold: Fraction = 0.6
    """T, the score threshold of the window selection rule."""

    def __post_init__(self) -> None:
        for part_count in (self.parts, *self.granularities):
            reason = f" (stride {STRIDE} * parts={part_count})"
            _require_multiple("height", self.height, STRIDE * part_count, reason)
        _require_multiple("width", self.width, STRIDE)
        has_part_windows = self.vertical == "parts"
        fits_resnet = all(width <= 64 << k for k, width in enumerate(self.block_widths or ()))
        if self.block_widths and (self.backbone == "resnet50" or not fits_resnet):
            self._reject_key("block_widths", "resnet10, 18 or 34, and at most [64, 128, 256, 512]")
        if self.vertical != "none" and self.parts < 2:
            self._reject_key("vertical", "parts >= 2")
        if self.vertical == "global" and (self.horizontal == "parts" or self.granularities):
            self._reject_key("vertical", 'horizontal="none" or "global", and granularities=[]')
        if self.visible_parts and (not has_part_windows or self.granularities or self.holistic):
            self._reject_key(
                "visible_parts", 'vertical="parts", granularities=[] and holistic=false'
            )
        if self.regressors_share != "nothing" and not has_part_windows:
            self._reject_key("regressors_share", 'vertical="parts"')
        if self.regressors_share != "nothing" and self.plain_regressors:
            self._reject_key("plain_regressors", 'regressors_share="nothing"')
        if self.regressors_share == "features" and (self.skip or self.head_dim != self.part_dim):
            self._reject_key("regressors_share", "head_dim equal to part_dim, and no skip")

    def _reject_key(self, key: str, requirement: str) -> NoReturn:
        value = msgspec.json.encode(getattr(self, key)).decode()
        raise ValueError(f"model.{key}={value} requires {requirement}.")

    @property
    def linear_parts(self) -> bool:
        """Whether a matrix can be folded into each part's last layer, and change nothing else."""
        return not self.part_relu and self.regressors_share != "features"

    @property
    def geometry(self) -> Selection:
        rows = self.height // STRIDE
        whole_body, visible_parts = self.vertical == "global", bool(self.visible_parts)
        return Selection(rows, rows // self.parts, self.threshold, whole_body, visible_parts)

    def resolve_for_dataset(
        self, cameras: tuple[str, ...], threshold: float | None
    ) -> "ModelConfig":
        return self if threshold is None else msgspec.structs.replace(self, threshold=threshold)


class DmlConfig(NetworkConfig, frozen=True, kw_only=True, tag="dml"):
    """The siamese network of Yi, Lei and Li (2014). Its parts are squares, as wide as the crop."""

    height: Side = 128
    """Input height, in pixels."""
    width: Side = 48
    """Input width, in pixels."""
    mirror: bool = True
    """Serve the sum of the embeddings of a crop and of its mirror image."""
    channels: Annotated[int, msgspec.Meta(ge=1, le=256)] = 64
    """Channel count of each convolution."""
    dim: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 500
    """Length of the embedding."""
    stride: Literal[1, 2] = 1
    """Stride of the shared convolution. With 2, every layer has a quarter of the operations."""
    view_specific: bool = False
    """Train a separate network for each camera."""
    views: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_VIEW_COUNT)] = ()
    """The cameras of a view-specific model. Training takes them from the data."""

    def __post_init__(self) -> None:
        reason = f" (4 * stride={self.stride})"
        _require_multiple("height", self.height, 4 * self.stride, reason)
        _require_multiple("width", self.width, 4 * self.stride, reason)
        if self.width > min(self.height, 128):
            raise ValueError(f"model.width={self.width} must be at most {min(self.height, 128)}.")

    def resolve_for_dataset(
        self, cameras: tuple[str, ...], threshold: float | None
    ) -> "ModelConfig":
        if not self.view_specific:
            return self
        if not 2 <= len(cameras) <= MAX_VIEW_COUNT:
            raise CdpmError(
                f"model.view_specific=true needs 2 to {MAX_VIEW_COUNT} cameras, and the data has "
                f"{len(cameras)}. Label the cameras, or use the recipe dml."
            )
        return msgspec.structs.replace(self, views=tuple(name.lower() for name in cameras))


class MgnConfig(NetworkConfig, frozen=True, kw_only=True, tag="mgn"):
    """MGN (Wang et al., 2018), the other network that Table VI times."""

    height: Side = 384
    """Input height, in pixels."""
    width: Side = 128
    """Input width, in pixels."""

    def __post_init__(self) -> None:
        _require_multiple("height", self.height, 96)
        _require_multiple("width", self.width, 32)


class VitConfig(NetworkConfig, frozen=True, kw_only=True, tag="vit"):
    """A vision transformer from timm, for use as a teacher."""

    height: Side = 192
    """Input height, in pixels."""
    width: Side = 64
    """Input width, in pixels."""
    backbone: str = "vit_base_patch14_dinov2"
    """The name of one of timm's `VisionTransformer` models."""
    patch_grid: tuple[PatchCount, PatchCount] = (16, 8)
    """Rows and columns of patches. The network resizes its input to them."""
    parts: PartCount = 3
    """Number of stripe features beside the global feature."""


ModelConfig = CdpmConfig | DmlConfig | MgnConfig | VitConfig


def _require_multiple(key: str, value: int, divisor: int, reason: str = "") -> None:
    if value % divisor:
        raise ValueError(f"model.{key}={value} must be a multiple of {divisor}{reason}.")
