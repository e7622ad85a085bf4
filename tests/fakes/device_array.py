"""Arrays in the fake device's memory, as CuPy or a video decoder would pass them."""

import numpy as np


class FakeDeviceArray:
    """A copy of `view`, a view of the contiguous `array`. It is written on the default stream."""

    def __init__(self, device, array, view=None):
        self._view = view = array if view is None else view
        self._device, self._byte_count, self.download_count = device, array.nbytes, 0
        device.push_context()
        self._address = device.allocate(array.nbytes)
        device.pop_context()
        device.write_on_default_stream(self._address, array.reshape(-1).view(np.uint8))
        address = self._address + view.ctypes.data - array.ctypes.data
        self.__cuda_array_interface__ = view.__array_interface__ | {"data": (address, False)}

    def get(self):
        self.download_count += 1
        return self._view

    def read_memory(self):
        return self._device.get_view(self._address, self._byte_count).view(self._view.dtype)
