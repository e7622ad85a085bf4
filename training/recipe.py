"""The schema and the loader of TOML training recipes.

`cdpm recipes` generates docs/recipes.md from the attribute docstrings in this module.
"""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.public_datasets import PUBLIC_DATASET_NAMES
from cdpm.runtime.files import StrPath
from cdpm.runtime.messages import quote_path
from cdpm.training.models.config import CdpmConfig, Fraction, ModelConfig, Settings, VitConfig

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
SPLICE_PIECE_COUNT = 3
"""The number of people in one spliced crop."""
INHERITED_MODEL_KEYS = (
    "block_widths", "skip", "unit_parts", "visible_parts", "instance_norm", "plain_regressors",
)  # fmt: skip
"""The model keys that a recipe takes from `--init` unless it sets them."""

PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0)]
ProperFraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class Sampling(Settings, frozen=True):
    batch: Annotated[int, msgspec.Meta(ge=2)] = 48
    """Crops in a batch, for each process."""
    per_person: PositiveInt = 1
    """Crops of one person in a row: A, of P x A sampling. With 1, a batch is a plain shuffle."""
    repeat: PositiveInt = 1
    """How often an epoch contains each crop. The paper has five translations of each."""
    hold_out: Annotated[int, msgspec.Meta(ge=0)] = 0
    """People kept out of training and scored at the end: at most 1 in 30, and none if under 5."""
    balance: Fraction = 0.0
    """A crop is sampled with weight n ** -balance, where n is its person's crop count."""
    first_data_share: ProperFraction = 0.0
    """If above 0, the fraction of each batch that is sampled from the first `--data`."""

    def __post_init__(self) -> None:
        if self.batch % self.per_person:
            raise ValueError(
                f"batch={self.batch} must be a multiple of per_person={self.per_person}"
            )


class Augmentation(Settings, frozen=True):
    flip: Fraction = 0.5
    """Probability of a horizontal flip."""
    shift: Fraction = 0.05
    """Largest translation, as a fraction of the height and of the width."""
    zoom: Annotated[float, msgspec.Meta(ge=0, le=0.4)] = 0.0
    """Each side of the box moves in or out by up to half of this fraction."""
    erase: Fraction = 0.5
    """Probability of random erasing."""
    erase_with: Literal["noise", "clutter"] = "noise"
    """The content of an erased rectangle. Clutter is background texture from other crops."""
    loosen: Fraction = 0.0
    """Probability of pasting the crop into a taller scene, which gives its boundaries."""
    loosen_annotated: bool = False
    """Apply `loosen` even if boundaries are given or predicted. The paper does not."""
    truncate: Fraction = 0.0
    """Probability of a half body: the top 38 to 85% of the crop or, rarely, the bottom."""
    widen: Fraction = 0.0
    """Probability of a box up to 40% wider, filled by reflection."""
    pad: Fraction = 0.0
    """Probability of a box up to 40% wider, filled with black."""
    narrow: Fraction = 0.0
    """Probability of a box up to 28% narrower."""
    colour: Fraction = 0.0
    """Probability of a change of exposure, gamma, contrast, saturation and white balance."""
    colour_cast: Fraction = 0.0
    """Probability of a strong white balance error, with haze."""
    grey: Fraction = 0.0
    """Probability of a grey crop, as from a camera's night mode."""
    blur: Fraction = 0.0
    """Probability of blurring."""
    sharpen: Fraction = 0.0
    """Probability of sharpening."""
    downscale: Fraction = 0.0
    """Probability of a loss of resolution, to a third or a fifth of the input's height."""
    noise: Fraction = 0.0
    """Probability of sensor noise."""
    compress: Fraction = 0.0
    """Probability of JPEG artefacts."""
    splice: Fraction = 0.0
    """Fraction of a batch's people who are assembled from three others (vertical CutMix)."""
    dye: Fraction = 0.0
    """Probability of a hue rotation. It changes the identity, so it needs `--teacher`."""
    blend: Fraction = 0.0
    """Probability of mixup with another crop. It needs `--teacher`."""


class Loss(Settings, frozen=True):
    label_smoothing: Fraction = 0.0
    """Label smoothing of the identity loss."""
    cosine_scale: NonNegativeFloat = 0.0
    """If above 0, the identity loss is a cosine softmax with this scale, on the whole embedding.
    With 0, each part has a linear classifier (Eq. 1)."""
    cosine_margin: Fraction = 0.0
    """Additive margin of the cosine softmax. It ramps up over the first quarter of a stage."""
    window_class: NonNegativeFloat = 1.0
    """Weight of the window classification loss: lambda 1 of Eq. 8."""
    window_offset: NonNegativeFloat = 1.0
    """Weight of the offset regression loss: lambda 2 of Eq. 8."""
    predicted_windows: bool = False
    """Train the parts at the windows that the vertical head selects, as in serving. The paper
    trains them at the annotated windows."""
    triplet_margin: NonNegativeFloat = 0.4
    """Margin of the holistic branch's triplet loss: alpha of Eq. 10."""
    soft_triplet: NonNegativeFloat = 0.0
    """Weight of a soft batch-hard triplet loss on the whole embedding."""
    ranking: NonNegativeFloat = 0.0
    """With `--teacher`, weight of the KL divergence between the student's and the teacher's
    similarities to a queue of earlier teacher embeddings."""
    pairs: Literal["deviance", "fisher"] = "deviance"
    """DML's cost: the binomial deviance or the Fisher criterion."""
    alpha: NonNegativeFloat = 2.0
    """Alpha of the binomial deviance."""
    beta: float = 0.5
    """Beta of the binomial deviance."""
    negative_cost: NonNegativeFloat = 2.0
    """The binomial deviance's cost c of a negative pair."""
    dropout: ProperFraction = 0.0
    """Dropout before DML's last layer."""
    whiten: Fraction = 0.0
    """If above 0, embeddings are whitened after training: each direction whose variance exceeds
    this fraction of the largest variances is reduced to it. CDPM uses the variance within people,
    and only if `part_relu` is false and `regressors_share` is not `features`."""


class Stage(Settings, frozen=True):
    epochs: Annotated[float, msgspec.Meta(gt=0, le=1e6)]
    """Length of the stage."""
    lr: PositiveFloat
    """Peak learning rate."""
    backbone_lr: PositiveFloat | None = None
    """Peak learning rate of the backbone, if it differs from `lr`."""
    layer_decay: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    """Ratio of a transformer block's learning rate to that of the next block."""
    trains: Literal["ide", "baseline", "all"] = "all"
    """The backbone under one classifier, PCB's uniform stripes, or the whole model."""
    frozen: tuple[str, ...] = ()
    """Glob patterns of layers, or `classifiers`, whose weights and statistics stay fixed."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """With `muon`, the ResNet blocks' kernels use Muon, and the other weights use AdamW. Muon
    computes in bfloat16, so on a CPU without it, a step takes seconds longer."""
    beta2: ProperFraction = 0.999
    """AdamW's decay rate of the second moment."""
    weight_decay: NonNegativeFloat = 5e-4
    """Weight decay of matrices and kernels."""
    clip_norm: PositiveFloat | None = None
    """Largest norm of the gradient."""
    schedule: Literal["step", "one-cycle", "cosine"] = "step"
    """`one-cycle` and `cosine` warm up, and then decay to zero linearly or along a cosine."""
    step_epochs: PositiveFloat = 20
    """The `step` schedule divides the learning rate by ten after this many epochs, repeatedly."""
    warmup: ProperFraction = 0.1
    """Fraction of the stage over which the other two schedules warm up."""
    decay_start: ProperFraction = 0.0
    """Fraction of the stage before which their learning rate does not decay."""
    augment: Augmentation | None = None
    """An `[augment]` table that replaces the recipe's in this stage."""
    final_augment_scale: Fraction = 1.0
    """Factor on the augmentation probabilities in the last tenth of the stage, except on `flip`,
    `loosen` and `truncate`."""


class Recipe(Settings, frozen=True):
    model: ModelConfig
    stages: Annotated[tuple[Stage, ...], msgspec.Meta(min_length=1)]
    base: str = ""
    """The built-in recipe or TOML file that this recipe extends."""
    pretrained: str = ""
    """The backbone's initial weights: a Hugging Face repository, a safetensors file, or `none`.
    `{backbone}` expands to `model.backbone`."""
    predict_boundaries: bool = False
    """Crops without annotation get the boundaries that the `--init` model predicts, or the
    default model if `--init` has no vertical head."""
    fit_skip: NonNegativeFloat = 0.0
    """If above 0, a linear metric on the backbone's third layer is fitted after training, and is
    added to each part at this fraction of the part's norm."""
    sampling: Sampling = Sampling()
    augment: Augmentation = Augmentation()
    loss: Loss = Loss()
    thresholds: dict[str, Fraction] = msgspec.field(default_factory=dict)
    """Values of `model.threshold` by data set name. The first `--data` selects one."""
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    """Seed of the initial weights, the held-out people, the sampling and the augmentation."""

    def __post_init__(self) -> None:
        model, sampling = self.model, self.sampling
        if any((stage.augment or self.augment).splice for stage in self.stages):
            if not isinstance(model, CdpmConfig):
                raise ValueError('augment.splice needs a CDPM: model.kind = "cdpm"')
            if sampling.batch < SPLICE_PIECE_COUNT * sampling.per_person:
                raise ValueError(
                    f"augment.splice needs at least {SPLICE_PIECE_COUNT} people in a batch, but "
                    f"batch={sampling.batch} and per_person={sampling.per_person}"
                )
        if self.fit_skip and not (isinstance(model, CdpmConfig) and model.linear_parts):
            raise ValueError(
                f"fit_skip={self.fit_skip} needs a CDPM with part_relu = false, "
                'and without regressors_share = "features"'
            )
        if isinstance(model, VitConfig) and not self.loss.cosine_scale:
            raise ValueError('model.kind = "vit" needs loss.cosine_scale above 0, such as 24')
        for name in self.thresholds:
            # A user's own data set is named "own-" and a hash.
            if name.lower() not in PUBLIC_DATASET_NAMES and not name.lower().startswith("own-"):
                raise ValueError(
                    f"[thresholds] has the key {name!r}, which names no data set. "
                    f"Set model.threshold, or use one of: {', '.join(PUBLIC_DATASET_NAMES)}"
                )


class _RecipeFile(NamedTuple):
    builtin_name: str
    """Empty for a user's file."""
    tables: dict[str, Any]


def list_recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))


def load_recipe(name_or_file: StrPath, init_config: ModelConfig | None = None) -> Recipe:
    """Load a built-in recipe or a TOML file. `init_config` is the config of `--init`.

    In the result, `base` names the nearest built-in recipe.
    """
    files = _read_with_bases(str(name_or_file), Path(), ())
    merged_tables: dict[str, Any] = {}
    for file in files:
        for key, value in file.tables.items():
            is_table = isinstance(value, dict) and isinstance(merged_tables.get(key), dict)
            merged_tables[key] = merged_tables[key] | value if is_table else value
        if file.builtin_name:
            merged_tables["base"] = file.builtin_name
        if file.builtin_name == "finetune" and init_config is not None:
            merged_tables["model"] = msgspec.to_builtins(init_config)
    model = merged_tables.get("model")
    is_cdpm = isinstance(model, dict) and model.setdefault("kind", "cdpm") == "cdpm"
    if is_cdpm and isinstance(init_config, CdpmConfig):
        merged_tables["model"] = (
            _get_inherited_keys(init_config, merged_tables["model"]) | merged_tables["model"]
        )
    try:
        return msgspec.convert(merged_tables, Recipe, strict=False)
    except msgspec.ValidationError as error:
        hint = (
            " Delete keep_init, which was removed in 0.6.0." if "keep_init" in merged_tables else ""
        )
        raise CdpmError(f"Recipe {name_or_file} is not valid: {error}.{hint}") from error


def _get_inherited_keys(init_config: CdpmConfig, model: dict[str, Any]) -> dict[str, Any]:
    """Return those of `INHERITED_MODEL_KEYS` that are compatible with the `model` table."""
    is_incompatible = {
        "block_widths": model.get("backbone", "resnet50") == "resnet50",
        "skip": model.get("regressors_share") == "features",
        "plain_regressors": model.get("regressors_share", "nothing") != "nothing",
        "visible_parts": model.get("vertical", "parts") != "parts"
        or bool(model.get("granularities") or model.get("holistic")),
    }
    keys = (key for key in INHERITED_MODEL_KEYS if not is_incompatible.get(key))
    return {key: getattr(init_config, key) for key in keys}


def _read_with_bases(
    name: str, directory: Path, visited_paths: tuple[Path, ...]
) -> list[_RecipeFile]:
    """Return the recipe `name`, preceded by the chain of files that its `base` key names."""
    builtin_name = name.lower() if name.lower() in list_recipe_names() else ""
    path = RECIPE_DIRECTORY / f"{builtin_name}.toml" if builtin_name else directory / name
    path = path.resolve()
    if not path.is_file():
        recipe_names = ", ".join(list_recipe_names())
        raise CdpmError(
            f"Recipe {quote_path(name)} does not exist. Give a TOML file, or one of: "
            f"{recipe_names}."
        )
    if path in visited_paths:
        raise CdpmError(
            f"Recipe {quote_path(path)} is its own base. Remove or change its `base` key."
        )
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CdpmError(
            f"Cannot read recipe {quote_path(path)} as TOML in UTF-8: {error}."
        ) from error
    base = tables.pop("base", None)
    bases = [] if base is None else _read_with_bases(str(base), path.parent, (*visited_paths, path))
    return [*bases, _RecipeFile(builtin_name, tables)]
