"""Embedding crops, or a frame and its boxes."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from cdpm.runtime.backends.device_output import write_output
from cdpm.runtime.backends.registry import EngineOptions, open_engine, open_fastest_engine
from cdpm.runtime.backends.runner import EngineRunner
from cdpm.runtime.bundle import Arrays, open_model, resolve_model_path
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import StrPath
from cdpm.runtime.preprocess.boxes import clip_corners, read_corners, validate_box_orientation
from cdpm.runtime.preprocess.crops import BoxCrops, is_degenerate_crop, split_images
from cdpm.runtime.preprocess.device_frames import DeviceFrame, open_frame_on_any_device
from cdpm.runtime.preprocess.images import ImageLike

type Images = Iterable[ImageLike] | ImageLike
type Floats = NDArray[np.float32]
type ErrorHandler = Callable[[int, CdpmError], None]


class Embedder:
    """A re-identification model, on the fastest available engine that passes its self-check.

    `model` is a bundle directory or a checkpoint; `None` is the default model. A `backend`,
    `precision`, `layout` or `device` that is named is honoured or refused, never replaced.
    Threads may share one `Embedder`. A forked child or an unpickled copy loads its own engine.
    """

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        backend: str = "auto",
        precision: str = "auto",
        layout: str = "auto",
        device: str | int | None = None,
        threads: int | None = None,
    ) -> None:
        self._options = EngineOptions(backend, precision, layout, device, threads)
        artifact = open_model(model)
        self._model_path = None if model is None else resolve_model_path(model).absolute()
        self._manifest = manifest = artifact.manifest
        runner = open_fastest_engine(artifact, self._options, next(iter(manifest.views), None))
        config = runner.config
        self._runners = {config.view: runner}
        for view in manifest.views[1:]:
            self._runners[view] = open_engine(artifact, replace(config, view=view))
        self.backend, self.precision, self.layout = config.backend, config.precision, config.layout
        self.device = "cpu" if config.gpu is None else f"cuda:{config.gpu}"
        self.dim = manifest.dim
        """The embeddings' length."""
        self.terms = manifest.terms
        """What the weights may be used for."""
        self.trained_on = manifest.trained_on
        self.trained_crops = manifest.trained_crops
        self.identity = manifest.identity
        """The model's fingerprint. Embeddings are comparable exactly when it is the same."""
        self.views = manifest.views
        """The names that `view=` takes. Empty unless the model has a network for each camera."""

    def embed(
        self,
        images: Images,
        *,
        color: str | None = None,
        view: str | None = None,
        on_error: ErrorHandler | None = None,
    ) -> Floats:
        """Return (N, D) unit rows for crops: paths, encoded bytes, PIL images or uint8 arrays.

        `color` is the arrays' pixel format. A crop with no content gives a row of zeros. With
        `on_error`, so does an unreadable one, after a call of `on_error(index, error)`.
        """
        return self._run_images(images, color, view, on_error)["vectors"]

    @overload
    def embed_boxes(
        self,
        frame: Any,
        boxes: Any,
        *,
        color: str | None = None,
        box_format: str = "xyxy",
        view: str | None = None,
    ) -> Floats: ...

    @overload
    def embed_boxes[Output](self, frame: Any, boxes: Any, *, out: Output, **_: Any) -> Output: ...

    def embed_boxes(  # type: ignore[misc]
        self,
        frame: Any,
        boxes: Any,
        *,
        color: str | None = None,
        box_format: str = "xyxy",
        view: str | None = None,
        out: Any = None,
    ) -> Any:
        """Return (N, D) unit rows for (N, 4) `boxes` in pixels, or a result object with `.xyxy`.

        `frame` is an image as for `embed`, or an array on a GPU. `box_format` is "xyxy", "ltwh" or
        "cxcywh". Boxes are clipped to the frame, and one with no content gives a row of zeros.
        With `out`, an (N, D) float32 array on the host or a GPU, fill that and return it.
        """
        runner, frame = self._get_runner(view), open_frame_on_any_device(frame, color)
        corners = read_corners(boxes, box_format)
        validate_box_orientation(corners, box_format)
        usable_boxes = {
            index: box
            for index, box in enumerate(clip_corners(corners, frame.height, frame.width))
            if not is_degenerate_crop(box[3] - box[1], box[2] - box[0])
        }
        if isinstance(frame, DeviceFrame) and usable_boxes and not runner.can_crop_on_device(frame):
            frame = frame.host_frame
        embeddings = runner.run(BoxCrops(frame, list(usable_boxes.values())))["vectors"]
        if len(usable_boxes) < len(corners):
            usable_embeddings = embeddings
            embeddings = np.zeros((len(corners), self.dim), np.float32)
            embeddings[list(usable_boxes)] = usable_embeddings
        return embeddings if out is None else write_output(embeddings, out, runner.config.gpu)

    def locate_parts(
        self, images: Images, *, color: str | None = None, view: str | None = None
    ) -> Floats:
        """Return (N, K, 2): each part's top and bottom, from 0 to 1 of the crop's height.

        A model without a vertical head gives its fixed stripes.
        """
        outputs = self._run_images(images, color, view)
        if (selection := self._manifest.selection) is None:
            stripes = np.array(self._manifest.stripes, np.float32)
            return np.tile(stripes, (len(outputs["vectors"]), 1, 1))
        bounds = selection.compute_bounds(outputs["windows"], outputs["offsets"])
        return bounds.astype(np.float32).clip(0, 1)

    def estimate_visibility(
        self, images: Images, *, color: str | None = None, view: str | None = None
    ) -> Floats:
        """Return (N, K): from 0 for a part outside the crop to 1 for one that was detected.

        A model not trained on missing parts gives ones. A crop with no content gives zeros.
        """
        outputs, selection = self._run_images(images, color, view), self._manifest.selection
        if selection is not None and selection.visible_parts:
            visibility = selection.compute_visibility(outputs["scores"])
        else:
            visibility = np.ones(selection.parts if selection else len(self._manifest.stripes))
        return (visibility * outputs["vectors"].any(1, keepdims=True)).astype(np.float32)

    def close(self) -> None:
        """Free the engine's memory and threads. This never blocks, even in a signal handler."""
        for runner in self._runners.values():
            runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Embedder {self.backend} {self.precision} {self.layout}, {self.dim}-d>"

    def __getstate__(self) -> dict[str, Any]:
        options = asdict(self._options)
        return {"model": self._model_path, "options": options, "fingerprint": self.identity}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Embedder.__init__(self, state["model"], **state["options"])
        if self.identity != state["fingerprint"]:
            raise CdpmError(
                f"The model {state['model'] or 'default'} was replaced after this Embedder was "
                "pickled, so its embeddings are not comparable. Create a new Embedder."
            )

    def _run_images(
        self, images: Images, color: object, view: str | None, on_error: ErrorHandler | None = None
    ) -> Arrays:
        runner, run_outputs, start_index = self._get_runner(view), [], 0
        for crops in split_images(images, color, collect_errors=on_error is not None):
            run_outputs.append(runner.run(crops))
            if on_error is not None:
                for index in sorted(crops.errors):
                    on_error(start_index + index, crops.errors[index])
            start_index += len(crops)
        if len(run_outputs) == 1:
            return run_outputs[0]
        return {name: np.concatenate([run[name] for run in run_outputs]) for name in run_outputs[0]}

    def _get_runner(self, view: str | None) -> EngineRunner:
        runner = self._runners.get(None if view is None else str(view).lower())
        if runner is None and not self.views:
            raise CdpmError(
                f"view is {view!r}, but this model serves every camera with one network. Omit view."
            )
        if runner is None:
            raise CdpmError(
                f"This model has a network for each camera, and view is {view!r}. "
                f"Give {' or '.join(f'view={name!r}' for name in self.views)} "
                "(--view on the command line)."
            )
        runner.validate_open()
        if runner.is_inherited:
            if runner.config.gpu is not None:
                raise CdpmError(
                    f"This Embedder is on {self.device}, and CUDA does not work in a forked child. "
                    'Create the Embedder after the fork, or use the start method "spawn".'
                )
            runner = self._runners[runner.config.view] = open_engine(runner.model, runner.config)
        return runner
