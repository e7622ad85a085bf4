"""Print the mean cosine of a portable export on OpenCV 4 or NCNN, by the documented steps.

Usage: run_portable.py opencv|ncnn DIR. It runs in a process of its own, where cv2 is version 4.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np


def run_opencv(directory, inputs):
    import cv2

    assert cv2.__version__.startswith("4.")
    network = cv2.dnn.readNetFromONNX(str(directory / "model.onnx"))
    for image in inputs:
        network.setInput(image[None])
        yield network.forward()[0]


def run_ncnn(directory, inputs):
    import ncnn

    converter = Path(find_spec("pnnx").origin).with_name("pnnx")  # Its Python wrapper needs torch.
    subprocess.run([converter, "model.onnx"], cwd=directory, check=True)
    network = ncnn.Net()
    assert network.load_param(str(directory / "model.ncnn.param")) == 0
    assert network.load_model(str(directory / "model.ncnn.bin")) == 0
    for image in inputs:
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image).clone())
            yield np.array(extractor.extract("out0")[1]).ravel()


if __name__ == "__main__":
    run_inference, directory = (
        {"opencv": run_opencv, "ncnn": run_ncnn}[sys.argv[1]],
        Path(sys.argv[2]),
    )
    actual = np.stack(list(run_inference(directory, np.load(directory / "reference-inputs.npy"))))
    print((actual * np.load(directory / "reference-outputs.npy")).sum(1).mean())
