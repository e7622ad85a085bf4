"""Files that earlier releases wrote still open. Never regenerate them."""

import shutil
from pathlib import Path

import pytest
import torch

from cdpm.training.models.checkpoint import Checkpoint, load_checkpoint
from cdpm.training.models.config import CdpmConfig, DmlConfig
from cdpm.training.models.registry import build_network
from tests.training.models.test_models import SMALL

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"


@pytest.fixture(scope="module")
def stored_bundle(tmp_path_factory):
    """Its weights are untrained, and repeat so that they compress."""
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(STORED_DIRECTORY / "version-1-bundle.tar.xz", directory)
    return directory / "version-1"


def test_version_1_bundle_and_checkpoint_give_their_stored_outputs(cli, stored_bundle):
    checks = cli("verify", stored_bundle)["checks"]
    assert {check["backend"] for check in checks} == {"openvino", "onnxruntime", "torch"}
    assert {check["precision"] for check in checks} == {"fp32", "fp16", "int8"}
    assert {check["layout"] for check in checks} == {"fused", "split"}


def test_version_1_checkpoint_keeps_its_tensors_and_architecture(stored_bundle):
    stored_checkpoint = load_checkpoint(stored_bundle)
    assert stored_checkpoint.terms == "Untrained weights, for tests."
    rewritten_checkpoint = Checkpoint.of(stored_checkpoint.network(), stored_checkpoint.terms)
    torch.testing.assert_close(
        rewritten_checkpoint.tensors, stored_checkpoint.tensors, atol=0, rtol=0
    )
    # An export with --mirror must get the fingerprint that its own release gave it.
    mirrored_architecture = stored_checkpoint.architecture.replace(
        '"mirror":false', '"mirror":true'
    )
    assert (
        stored_checkpoint.with_settings(mirror=True).architecture
        == mirrored_architecture
        != stored_checkpoint.architecture
    )


@pytest.mark.parametrize(
    ("config", "name", "is_transposed"),
    [
        (CdpmConfig(**SMALL), "backbone.conv1.weight", True),
        (CdpmConfig(**SMALL), "branches.0.attention.down.conv.weight", False),
        (CdpmConfig(**SMALL, horizontal="global"), "attention.down.conv.weight", True),
        (DmlConfig(channels=2, dim=4), "towers.0.shared.0.weight", False),
    ],
)
def test_kernels_are_stored_in_the_orientation_of_version_1(config, name, is_transposed):
    network = build_network(config)
    kernel = network.get_parameter(name).half()
    assert Checkpoint.of(network, "").tensors[name].equal(kernel.mT if is_transposed else kernel)
