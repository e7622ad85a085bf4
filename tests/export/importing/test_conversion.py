"""These call the converter in this process. `tests/cli/test_import.py` covers the child process."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from cdpm import CdpmError
from cdpm.export.graph import compile_graph
from cdpm.export.importing.conversion import ImportRequest
from cdpm.export.importing.isolation import try_convert_model
from cdpm.export.importing.presets import InputFormat, check_input_format
from tests.export.importing.models import HEIGHT, WIDTH, build_model, embed_with_onnxruntime

IMAGES = np.random.default_rng(0).integers(0, 256, (5, HEIGHT, WIDTH, 3), np.uint8)
IMAGENET_INPUTS = (IMAGES / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
CLASSIFIER = "y = Flatten (features) z = MatMul (y, w751)"
SUBTRACT_MEAN = {"stem": "x = Sub (input, mean)", "constants": {"mean": np.float32(120)}}


@pytest.fixture
def convert_onnx(tmp_path):
    def write_and_convert(model, like="torchreid", output_name=None, **format_fields):
        path = tmp_path / "model/model.onnx"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        input_format = check_input_format(InputFormat(**format_fields), like)
        return try_convert_model(ImportRequest(path, like, input_format, output_name))

    return write_and_convert


def assert_same_embeddings(converted_model, model, inputs):
    assert not isinstance(converted_model, str), converted_model
    (actual,) = compile_graph(ir.from_proto(converted_model.proto), None)(IMAGES).values()
    assert (actual * embed_with_onnxruntime(model, inputs)).sum(1).min() > 0.9999


def make_reshape_options(*shape):
    return {"head": "y = Reshape (features, shape)", "constants": {"shape": np.array(shape)}}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"opset": 7}, id="old opset"),
        pytest.param({"opset": 21}, id="new opset"),
        pytest.param({"dtype": "float16"}, id="fp16"),
        pytest.param({"shape": "1, 3, 32, 16", **make_reshape_options(1, -1)}, id="batch of 1"),
        pytest.param(
            {"shape": "3, 3, 32, 16", **make_reshape_options(3, 64, 1, 1)}, id="batch of 3"
        ),
        pytest.param(make_reshape_options(1, 64), id="dynamic batch with a constant of 1"),
        pytest.param(
            {"head": "f = Flatten (features) y = Squeeze (f)", "shape": "1,3,32,16"}, id="squeeze"
        ),
        pytest.param({"head": CLASSIFIER, "outputs": "z y"}, id="logits and embedding"),
        pytest.param({"head": "f = Flatten (features) y = MatMul (f, w32)"}, id="linear embedding"),
        pytest.param(
            {
                "head": "f = Flatten (features) y = Concat <axis = 1> (token, f)",
                "shape": "1,3,32,16",
            },
            id="class token",
        ),
        pytest.param(
            {
                "head": "t = Transpose <perm = [2, 0, 3, 1]> (features) r = Reshape (t, merged) "
                "s = Softmax (r) u = Reshape (s, split) v = Transpose <perm = [1, 0, 2]> (u) "
                "y = Flatten (v)",
                "shape": "1, 3, 32, 16",
                "constants": {"merged": np.array([4, 16]), "split": np.array([4, 1, 16])},
            },
            id="batch on the second axis, as in attention",
        ),
        pytest.param(
            {"head": "m = MeanVarianceNormalization <axes = [2, 3]> (features) y = Flatten (m)"},
            id="variance normalization",
        ),
    ],
)
def test_converted_graph_matches_source(convert_onnx, options):
    model = build_model(**options)
    assert_same_embeddings(convert_onnx(model), model, IMAGENET_INPUTS.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"like": "fast-reid"}, IMAGES),
        ({"like": "omz"}, IMAGES[..., ::-1]),
        ({"like": "torchreid", "color": "bgr"}, IMAGENET_INPUTS[..., ::-1]),
        ({"like": None, "color": "rgb", "mean": (0.5,), "std": (0.5,)}, IMAGES / 127.5 - 1),
        ({"like": None, "color": "rgb", "mean": (0.5,), "std": (1,)}, IMAGES / 255 - 0.5),
        (
            {"like": None, "color": "bgr", "mean": (90, 120, 150), "std": (255,)},
            (IMAGES[..., ::-1] - np.array([90, 120, 150])) / 255,
        ),
    ],
)
def test_preprocessing_is_folded_into_graph(convert_onnx, options, inputs):
    model = build_model()
    assert_same_embeddings(convert_onnx(model, **options), model, inputs.transpose(0, 3, 1, 2))


def test_channels_last_input_with_dynamic_size(convert_onnx):
    model = build_model(stem="x = Transpose <perm = [0, 3, 1, 2]> (input)", shape="N, H, W, 3")
    assert_same_embeddings(convert_onnx(model, "omz", size=(32, 16)), model, IMAGES[..., ::-1])


def test_omz_training_export_takes_rgb(convert_onnx):
    constants = {"gain": np.ones(3, np.float32), "bias": np.zeros(3, np.float32)}
    stem, name = "x = InstanceNormalization (data, gain, bias)", "reid_embedding"
    model = build_model(f"{name} = Flatten (features)", name, stem=stem, constants=constants)
    model.graph.input[0].name = "data"
    assert convert_onnx(model, "omz").input_format.color == "rgb"


def test_fingerprint_depends_on_preprocessing_but_not_on_external_data(convert_onnx, tmp_path):
    model = build_model()
    expected = convert_onnx(model).fingerprint
    assert convert_onnx(model, "omz").fingerprint != expected
    onnx.save(model, tmp_path / "model/x.onnx", save_as_external_data=True, size_threshold=0)
    assert convert_onnx((tmp_path / "model/x.onnx").read_bytes()).fingerprint == expected


def test_named_output_resolves_ambiguity_and_removes_classifier(convert_onnx):
    model = build_model("y = Flatten (features) z = Relu (y)", "z y")
    assert "could each be the embedding" in convert_onnx(model)
    assert "no tensor 'q'" in convert_onnx(model, output_name="q")
    converted_model = convert_onnx(build_model(CLASSIFIER, "z"), output_name="y")
    assert_same_embeddings(converted_model, model, IMAGENET_INPUTS.transpose(0, 3, 1, 2))


def make_expand_options(source, *shape):
    head = (
        f"big = Expand ({source}, shape) m = ReduceMax (big) f = Add (features, m) y = Flatten (f)"
    )
    return {"head": head, "constants": {"shape": np.array(shape), "one": np.float32(1)}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"head": CLASSIFIER, "outputs": "z"}, "751 classes), whose features are the tensor 'y'"),
        ({"head": "f = Flatten (features) y = Softmax (f)"}, "classifier's probabilities"),
        (
            {"head": "f = Flatten (features) logits = MatMul (f, w32)", "outputs": "logits"},
            "logits",
        ),
        (make_reshape_options(-1, 8, 8), "detector's boxes"),
        ({"head": "y = NonMaxSuppression (features, features)"}, "it is a detector"),
        ({"head": "y = custom.Op (features)"}, "custom::Op"),
        ({"head": "y = QuantizeLinear (features, token)"}, "already quantized"),
        ({"head": "y = Loop (features)"}, "no bound"),
        ({"head": "y = RandomNormalLike (features)"}, "random"),
        ({"head": "f = Flatten (features) y = Sub (f, f)"}, "is zero"),
        ({"head": "f = Flatten (features) y = Log (f)"}, "not finite"),
        ({"head": "f = Flatten (features) y = Add (f, y)"}, "not a valid model"),
        (
            {"head": "f = Flatten (features) s = Softmax <axis = 0> (f) y = Add (f, s)"},
            "batch size",
        ),
        ({"shape": "N, 128"}, "one input: color images"),
        ({"shape": "N, 3, 100000, 100000"}, "sides from 16 to 1024"),
        ({"shape": "1000000, 3, 32, 16"}, "exceeds the limit"),
        (make_expand_options("one", 10**6, 10**6), "exceeds the limit"),
        (make_expand_options("features", 10**9, 16, 4, 1), "exceeds the limit"),
        (SUBTRACT_MEAN, "normalized twice"),
    ],
)
def test_unsuitable_model_is_refused_with_reason(convert_onnx, options, expected):
    assert expected in convert_onnx(build_model(**options))


@pytest.mark.parametrize("route", ["parent", "absolute", "link", "constant node", "hard link"])
def test_model_cannot_read_outside_its_directory(convert_onnx, tmp_path, route):
    """The outside file holds the right weights, so reading it would succeed."""
    model, outside_path = build_model(), tmp_path / "outside.bin"
    tensor = model.graph.initializer[0]
    outside_path.write_bytes(tensor.raw_data)
    (tmp_path / "model").mkdir()
    link = tmp_path / "model/link.bin"
    (link.hardlink_to if route == "hard link" else link.symlink_to)(outside_path)
    location = (
        link.name if "link" in route else outside_path if route == "absolute" else "../outside.bin"
    )
    onnx.external_data_helper.set_external_data(tensor, str(location))
    tensor.ClearField("raw_data")
    if route == "constant node":
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["k1"], value=tensor))
        del model.graph.initializer[0]
    assert ("hard link" if route == "hard link" else "outside its directory") in convert_onnx(model)


def test_declared_size_of_weights_is_limited(convert_onnx):
    model = build_model()
    model.graph.initializer[0].dims[0] = 10**12
    assert "exceeds the limit of 1024 MiB" in convert_onnx(model)


@pytest.mark.parametrize("length", [0, 1, 40, 2000])
def test_truncated_file_is_refused(convert_onnx, length):
    assert "export it again" in convert_onnx(build_model().SerializeToString()[:length])


@pytest.mark.parametrize(
    ("format_fields", "expected"),
    [
        ({}, "--like torchreid|fast-reid|omz, or --color, --mean, --std"),
        ({"color": "rgb", "mean": (1, 2), "std": (1,)}, "--mean is [1, 2]"),
        ({"color": "rgb", "mean": (0,), "std": (0,)}, "--std is [0]"),
        ({"color": "rgb", "mean": (127.5,), "std": (1 / 128,)}, "give --std 128"),
        ({"color": "rgb", "mean": (np.nan,), "std": (1,)}, "--mean is [nan]"),
    ],
)
def test_missing_or_invalid_preprocessing_is_refused(format_fields, expected):
    with pytest.raises(CdpmError) as error_info:
        check_input_format(InputFormat(**format_fields), None)
    assert expected in str(error_info.value)
