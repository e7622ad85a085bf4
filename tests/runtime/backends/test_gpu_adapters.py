"""The CUDA adapters on a real GPU. `make test-gpu` runs these tests."""

from contextlib import closing

import numpy as np
import pytest
import torch

from cdpm.runtime.backends.tensorrt.gpu import CudaBindings, PyCuda

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("adapter_class", "module"), [(CudaBindings, "cuda.bindings"), (PyCuda, "pycuda")]
)
def test_adapter_replays_copies_across_two_streams(adapter_class, module):
    pytest.importorskip(f"{module}.driver")
    torch_tensor, byte_count = torch.ones(4, device=CUDA), 1 << 24
    with closing(adapter_class(0)) as gpu, gpu.make_current():
        assert (gpu.name, gpu.capability) == (
            torch.cuda.get_device_name(0),
            torch.cuda.get_device_capability(0),
        )
        source, destination, address = (
            gpu.allocate_pinned(byte_count),
            gpu.allocate_pinned(byte_count),
            gpu.allocate(byte_count),
        )
        main_stream, other_stream = gpu.create_stream(), gpu.create_stream()

        def enqueue():
            gpu.upload(address, source, main_stream)
            gpu.wait_for_stream(other_stream, main_stream)
            gpu.download(destination, address, other_stream)
            gpu.wait_for_stream(main_stream, other_stream)

        launch = gpu.capture(main_stream, enqueue)
        assert (launch is enqueue) == (adapter_class is PyCuda)
        for seed in range(3):
            source[:] = np.random.default_rng(seed).integers(0, 256, byte_count, np.uint8)
            launch()
            gpu.synchronize(main_stream)
            assert np.array_equal(destination, source)
    assert torch_tensor.sum() == 4  # PyTorch's context has outlived ours.
