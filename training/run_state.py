"""The files in a run's output directory, and the migration of their former format.

An unfinished run has `resume.safetensors`, whose classifiers are a biometric template of each
person. When the model is written, that file is replaced by `run.json`, which has no tensors.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from cdpm.runtime.bundle import CHECKPOINT_FILENAME, open_model
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import write_atomically
from cdpm.runtime.gallery.mapping import FORMER_DEFAULT_FINGERPRINTS
from cdpm.runtime.messages import quote_path
from cdpm.training.data.annotation import Annotations
from cdpm.training.data.training_set import TrainingSet, hold_out_people
from cdpm.training.models.checkpoint import is_stored_transposed, load_checkpoint
from cdpm.training.objectives.base import Objective
from cdpm.training.optimizers import OptimizerState, group_parameters
from cdpm.training.recipe import Recipe
from cdpm.training.run_record import VERSION, RunRecord, decode_json
from cdpm.training.schedule import TrainingProgress

log = logging.getLogger("cdpm")
RECIPES_CHANGED_SINCE_VERSION_1 = ("finetune", "edge-teacher", "edge-student")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint_path = path / CHECKPOINT_FILENAME
        self.resume_path = path / "resume.safetensors"
        self.record_path = path / "run.json"

    @contextmanager
    def lock(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path / ".train.lock", timeout=0))
            except Timeout as error:
                raise CdpmError(
                    f"Another run is training in {quote_path(self.path)}. Choose another --out."
                ) from error
            except OSError as error:
                raise CdpmError(
                    f"Cannot write to {quote_path(self.path)}: {error.strerror}. Choose another "
                    "--out."
                ) from error
            for partial_file in self.path.glob(f".*-{self.resume_path.name}"):
                partial_file.unlink()  # Left by a kill during a save.
            yield

    def load_record(
        self,
        requested_record: RunRecord,
        training_set: TrainingSet,
        annotations: Annotations | None,
    ) -> RunRecord | None:
        """Return the stored run's record, if any. Version 1 is completed from the arguments."""
        if self.resume_path.exists():
            with _report_damage(self.resume_path):
                metadata = self._read_metadata()
                if "record" in metadata:
                    return _decode_record(metadata["record"], self.resume_path)
                return self._migrate_record(metadata, requested_record, training_set, annotations)
        if not self.checkpoint_path.exists():
            return None
        if self.record_path.exists():
            with _report_damage(self.record_path):
                record = _decode_record(self.record_path.read_bytes(), self.record_path)
            if record.fingerprint == load_checkpoint(self.checkpoint_path).identity:
                return record
        raise CdpmError(
            f"{quote_path(self.checkpoint_path)} would be overwritten. Move it, or choose another "
            "--out."
        )

    def save_state(
        self,
        record: RunRecord,
        objective: Objective,
        teacher_state: dict[str, Tensor],
        optimizer_state: OptimizerState,
    ) -> None:
        groups = {"model": objective.state_dict(), "teacher": teacher_state, **optimizer_state}
        tensors = {
            f"{group}/{name}": tensor.contiguous()
            for group, group_tensors in groups.items()
            for name, tensor in group_tensors.items()
        }
        metadata = {"record": msgspec.json.encode(record).decode()}
        with write_atomically(self.resume_path, private=True) as temporary_path:
            temporary_path.write_bytes(save(tensors, metadata))

    def load_state(
        self, record: RunRecord, objective: Objective
    ) -> tuple[dict[str, Tensor], OptimizerState]:
        """Load the weights into `objective`. Return the teachers' and the optimizer's state."""
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        with _report_damage(self.resume_path):
            for key, tensor in load_file(self.resume_path).items():
                group, name = key.split("/", 1)
                groups[group][name] = tensor.to(objective.network.pixel_mean.device, copy=True)
            weights, teacher_state = groups.pop("model"), groups.pop("teacher", {})
            if "record" not in self._read_metadata():
                weights, groups = _migrate_tensors(weights, groups, record, objective)
            objective.load_state_dict(weights)
        return teacher_state, groups

    def finish_run(self, record: RunRecord) -> None:
        with write_atomically(self.record_path, private=True) as temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(record))
        self.resume_path.unlink(missing_ok=True)

    def _read_metadata(self) -> dict[str, str]:
        with safe_open(self.resume_path, "pt") as file:
            return file.metadata() or {}

    def _migrate_record(
        self,
        metadata: dict[str, str],
        requested_record: RunRecord,
        training_set: TrainingSet,
        annotations: Annotations | None,
    ) -> RunRecord:
        """Version 1 (cdpm 0.5.0) identifies its data by one hash of the file names and labels."""
        tables = decode_json(metadata["recipe"])
        tables.pop("keep_init", None)
        recipe = msgspec.convert(
            tables | {"pretrained": requested_record.recipe.pretrained}, Recipe
        )
        inputs = {key: metadata.get(key, "") for key in requested_record.inputs}
        # `--init default` and some built-in recipes meant something else to that release.
        default_fingerprint = open_model(None).manifest.identity
        has_default_changed = (
            inputs["--init"] in FORMER_DEFAULT_FINGERPRINTS.keys() - {default_fingerprint}
            and requested_record.inputs["--init"] == default_fingerprint
        )
        if has_default_changed:
            inputs["--init"] = default_fingerprint
        original_recipe, model = None, requested_record.model
        if has_default_changed or requested_record.recipe.base in RECIPES_CHANGED_SINCE_VERSION_1:
            log.warning("%s continues under the recipe with which it was started.", self.path)
            original_recipe, model = recipe, recipe.model

        training_set = hold_out_people(training_set, recipe, min_count=0)
        indices = training_set.training_indices
        samples = (training_set.samples[index] for index in indices)
        for key, value in (
            ("data", [(sample.path.name, sample.person, sample.camera) for sample in samples]),
            ("--boundaries", annotations and annotations.boundaries[indices].tobytes()),
        ):
            if metadata[key] != hashlib.sha256(repr((value,)).encode()).hexdigest()[:12]:
                inputs[key] = metadata[
                    key
                ]  # `requested_record` lacks the key, so they will differ.
        progress = msgspec.json.decode(metadata["position"], type=TrainingProgress)
        is_written = progress.finished and self.checkpoint_path.exists()
        return msgspec.structs.replace(
            requested_record,
            recipe=requested_record.recipe if original_recipe else recipe,
            original_recipe=original_recipe,
            inputs=inputs,
            labels=training_set.labels.tolist(),
            class_count=training_set.class_count,
            model=model.resolve_for_dataset(training_set.camera_names, None),
            progress=progress,
            fingerprint=load_checkpoint(self.checkpoint_path).identity if is_written else "",
        )


def _migrate_tensors(
    weights: dict[str, Tensor],
    indexed_state: OptimizerState,
    record: RunRecord,
    objective: Objective,
) -> tuple[dict[str, Tensor], OptimizerState]:
    """Version 1 has transposed kernels, and keys the optimizer state by parameter index."""

    def transpose_kernel(name: str, tensor: Tensor, height_axis: int) -> Tensor:
        is_transposed = is_stored_transposed(record.model, name.removeprefix("network."))
        is_kernel = is_transposed and tensor.ndim == 4
        return tensor.transpose(height_axis, height_axis + 1) if is_kernel else tensor

    stage = (record.original_recipe or record.recipe).stages[record.progress.stage]
    groups = group_parameters(objective, stage, decay_classifier_biases=True)  # As in version 1.
    names = [name for group in groups.values() for name in group]
    optimizer_state = {}
    for index, state in indexed_state.items():
        name = names[int(index)]  # The optimizer's tensors have their channels last.
        optimizer_state[name] = {key: transpose_kernel(name, t, 1) for key, t in state.items()}
    return {name: transpose_kernel(name, t, 2) for name, t in weights.items()}, optimizer_state


def _decode_record(text: str | bytes, path: Path) -> RunRecord:
    fields = decode_json(text)
    if fields["version"] != VERSION:
        raise CdpmError(
            f"{quote_path(path)} has format version {fields['version']}, and this cdpm reads up to "
            "version "
            f"{VERSION}. Upgrade cdpm."
        )
    return msgspec.convert(fields, RunRecord)


@contextmanager
def _report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CdpmError(
            f"{quote_path(path)} is damaged ({error}). Delete it to start again."
        ) from error
