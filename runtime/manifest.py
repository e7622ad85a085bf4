"""A bundle's manifest: the only contract between export and runtime."""

import json
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.messages import quote_path
from cdpm.runtime.selection import Selection

FORMAT = "cdpm-bundle"
VERSION = 1
MANIFEST_FILENAME = "manifest.json"
PRECISIONS = ("fp32", "fp16", "int8")
LAYOUTS = ("fused", "split")

FileName = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\Z")]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 17)]
Target = Literal["any", "cpu", "tensorrt"]
Precision = Literal["fp32", "fp16", "int8"]
LOWEST_MIN_COSINE = 0.9


class TensorSpec(msgspec.Struct, frozen=True):
    """A graph's input or output. The shape omits the batch axis."""

    dtype: Literal["uint8", "int32", "float32"]
    shape: tuple[Size, ...]


class GraphSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    file: FileName
    role: Literal["fused", "trunk", "part"]
    """The manifest lists parts in the order of their segments."""
    precision: Precision
    target: Target
    """INT8 has one graph for CPUs and one for TensorRT."""
    inputs: dict[FileName, TensorSpec]
    outputs: dict[FileName, TensorSpec]
    view: str | None = None

    @property
    def layout(self) -> str:
        return "fused" if self.role == "fused" else "split"


class Segment(msgspec.Struct, frozen=True):
    """A slice of the embedding, and the located windows on which it depends."""

    size: Size
    windows: tuple[int, ...]


class Preprocessing(msgspec.Struct, frozen=True):
    """What a program must do to a frame before it runs a graph. The graph does the rest."""

    color: Literal["rgb"] = "rgb"
    layout: Literal["NHWC", "NCHW"] = "NHWC"
    dtype: Literal["uint8", "float32"] = "uint8"
    value_range: tuple[int, int] = (0, 255)
    crop: str = "Round the box's corners to whole pixels, and clip it to the frame."
    resize: str = (
        "Stretch the crop to width x height with an antialiased bilinear (triangle) filter, as "
        "Pillow's Image.BILINEAR does. OpenCV's INTER_LINEAR does not antialias."
    )


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    identity: str
    """The model's fingerprint: the same for every precision and back end."""
    terms: str
    trained_on: tuple[str, ...] = ()
    height: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    width: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    preprocessing: Preprocessing = Preprocessing()
    segments: Annotated[tuple[Segment, ...], msgspec.Meta(min_length=1)]
    stripes: tuple[tuple[float, float], ...]
    selection: Selection | None
    views: tuple[str, ...]
    precision_order: dict[Literal["cpu", "gpu"], tuple[str, ...]] = {}
    """The precisions that "auto" tries on a device, in order. Absent: the back end's own order."""
    min_cosines: dict[str, Annotated[float, msgspec.Meta(ge=LOWEST_MIN_COSINE, le=1)]] = {}
    """For a precision, the self-check's limit on the mean cosine, in place of the default."""
    runtimes: dict[FileName, str] = {}
    """The runtimes that each graph is meant for, for people who load it in their own program."""
    checkpoint: FileName | None = None
    """None for an imported or adapted model."""
    probes: FileName = "none"
    """The reference inputs, and the source model's outputs for them."""
    reference_frames: tuple[FileName, ...] = ()
    """For each view, a JSON file that names a drawn frame, and has boxes and their embeddings."""
    parent_mappings: FileName | None = None
    """Matrices that map earlier models' embeddings to this model's, by their fingerprints."""
    graphs: tuple[GraphSpec, ...] = ()
    files: dict[FileName, str] = {}
    """Each file's SHA-256."""
    trained_crops: str = ""
    """Hashes of the training crops, encoded by `evaluation.provenance`."""

    @property
    def dim(self) -> int:
        return sum(segment.size for segment in self.segments)


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_FILENAME
    if not path.is_file():
        raise CdpmError(
            f"Directory {quote_path(directory)} is not a bundle: {MANIFEST_FILENAME} is missing. "
            "Create a bundle with cdpm export, or from an ONNX model with cdpm import."
        )
    try:
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise CdpmError(
                f"{quote_path(path)} is not a bundle manifest: its format field is not {FORMAT!r}."
            )
        if fields.get("version") != VERSION:
            raise CdpmError(
                f"Bundle {quote_path(directory)} has format version {fields.get('version')}, and "
                f"this cdpm reads version {VERSION}. Upgrade cdpm."
            )
        return msgspec.convert(fields, Manifest)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise create_damage_error(directory, f"{MANIFEST_FILENAME}: {error}") from error


def create_damage_error(directory: Path, cause: str) -> CdpmError:
    return CdpmError(
        f"Bundle {quote_path(directory)} is damaged ({cause}). Copy or export it again."
    )
