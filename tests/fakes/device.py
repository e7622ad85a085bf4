"""A fake CUDA device: memory, and streams whose operations run only on synchronisation."""

import ctypes
import itertools
import threading
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

DEFAULT_STREAM = 1


class DeviceError(Exception):
    """What the real driver reports as an error, or what would be undefined behaviour there."""


def get_host_bytes(address, byte_count):
    return np.frombuffer((ctypes.c_uint8 * byte_count).from_address(address), np.uint8)


@dataclass
class Stream:
    clock: Counter = field(default_factory=Counter)
    """For each stream, how much of its work is ordered before this stream's next."""
    capture: list | None = None


class Device:
    def __init__(self, name):
        self.name = name
        self.lock = threading.RLock()
        self.handles = itertools.count(1 << 40, 1 << 32)
        self.memory, self.pinned, self.streams, self.events, self.graphs = {}, {}, {}, {}, {}
        self.default_stream = Stream()
        self.context_refcount = 0
        self.live_objects = Counter()
        self.counts = Counter()
        self.failing_calls = set()
        """Names of TensorRT calls that report failure."""
        self.faults = []
        """Misuse that happened where no error can be raised, as in a destructor."""
        self._pending = []
        self._local = threading.local()

    def count_leaks(self):
        tables = (self.memory, self.pinned, self.streams, self.events, self.graphs)
        return sum(map(len, tables)) + self.live_objects.total()

    def push_context(self):
        self._local.depth = self.get_context_depth() + 1

    def pop_context(self):
        self.require_context()
        self._local.depth -= 1

    def get_context_depth(self):
        return getattr(self._local, "depth", 0)

    def require_context(self, blocking=False):
        if not self.get_context_depth():
            raise DeviceError("no context is current in this thread")
        if blocking and getattr(self._local, "capturing", False):
            raise DeviceError("not permitted while a stream is capturing")

    def create_resource(self, table, value):
        self.require_context(blocking=table is self.memory or table is self.pinned)
        handle = value.ctypes.data if table is self.pinned else next(self.handles)
        table[handle] = value
        self.counts["allocations"] += table is self.memory or table is self.pinned
        return handle

    def destroy_resource(self, table, handle):
        self.require_context()
        if table.pop(handle, None) is None:
            raise DeviceError("freed twice, or never allocated")

    def allocate(self, byte_count, table=None):
        if byte_count <= 0:
            raise DeviceError(f"{byte_count=} must be positive")
        return self.create_resource(
            self.memory if table is None else table, np.full(byte_count, 0xFF, np.uint8)
        )

    def get_view(self, address, byte_count, table=None):
        for start, block in list((self.memory if table is None else table).items()):
            if start <= address and address + byte_count <= start + len(block):
                return block[address - start : address - start + byte_count]
        raise DeviceError(f"the allocation at {address=} is missing or too small for {byte_count=}")

    def get_stream(self, handle):
        self.require_context()
        if handle not in self.streams:
            raise DeviceError("the default stream, or none")
        return self.streams[handle]

    def submit_operation(self, handle, operation, reads=(), writes=(), begin=None):
        """Queue `operation`. Unordered operations must not overlap in memory that either writes."""
        with self.lock:
            stream = self.get_stream(handle)
            stream.clock[handle] += 1
            if stream.capture is not None:
                stream.capture.append(
                    lambda: self.submit_operation(handle, operation, reads, writes, begin)
                )
                return
            for other_handle, tick, _, other_reads, other_writes in self._pending:
                has_conflict = _ranges_overlap(
                    writes, [*other_reads, *other_writes]
                ) or _ranges_overlap(reads, other_writes)
                if has_conflict and stream.clock[other_handle] < tick:
                    raise DeviceError("two streams race for the same memory")
            if begin:
                begin()
            self._pending.append((handle, stream.clock[handle], operation, reads, writes))

    def upload(self, address, host_address, byte_count, handle):
        """As in CUDA, pinned memory is read later, and pageable memory is copied at once."""
        target, source = (
            self.get_view(address, byte_count),
            get_host_bytes(host_address, byte_count),
        )
        if not any(
            start <= host_address < start + len(block) for start, block in self.pinned.items()
        ):
            source = source.copy()
        self.submit_operation(
            handle, lambda: np.copyto(target, source), writes=[(address, byte_count)]
        )

    def download(self, host_address, address, byte_count, handle):
        """Until the stream is synchronised, the host's side reads as NaN."""
        target, source = (
            self.get_view(host_address, byte_count, self.pinned),
            self.get_view(address, byte_count),
        )

        def fill_with_nan():
            self.counts["bytes downloaded"] += byte_count
            target.fill(0xFF)

        self.submit_operation(
            handle, lambda: np.copyto(target, source), [(address, byte_count)], begin=fill_with_nan
        )

    def write_on_default_stream(self, address, source_bytes):
        """Queue a write by the host application. It happens only once something waits for it."""
        target = self.get_view(address, len(source_bytes))
        self.default_stream.clock[DEFAULT_STREAM] += 1
        tick, writes = self.default_stream.clock[DEFAULT_STREAM], [(address, len(source_bytes))]
        self._pending.append(
            (DEFAULT_STREAM, tick, lambda: np.copyto(target, source_bytes), (), writes)
        )

    def synchronize_all(self):
        with self.lock:
            pending_operations, self._pending = self._pending, []
            for _, _, operation, _, _ in pending_operations:
                operation()

    def record_event(self, event, handle):
        stream = self.default_stream if handle == DEFAULT_STREAM else self.get_stream(handle)
        self.events[event] = (stream.clock.copy(), stream.capture)
        if stream.capture is not None:
            stream.capture.append(lambda: self.record_event(event, handle))

    def wait_for_event(self, handle, event):
        stream, (clock, capture) = self.get_stream(handle), self.events[event]
        stream.clock |= clock
        if capture is not None:
            stream.capture = capture
            capture.append(lambda: self.wait_for_event(handle, event))

    def synchronize(self, handle):
        with self.lock:
            self.require_context(blocking=True)
            clock = self.get_stream(handle).clock
            completed_operations = [item for item in self._pending if item[1] <= clock[item[0]]]
            self._pending = [item for item in self._pending if item[1] > clock[item[0]]]
            for _, _, operation, _, _ in completed_operations:
                operation()

    def begin_capture(self, handle):
        self.get_stream(handle).capture = []
        self._local.capturing = True

    def end_capture(self, handle):
        origin = self.get_stream(handle)
        steps, self._local.capturing = origin.capture, False
        members = {h: s for h, s in list(self.streams.items()) if s.capture is steps}
        for stream in members.values():
            stream.capture = None
        if any(origin.clock[h] < stream.clock[h] for h, stream in members.items()):
            raise DeviceError("a forked stream was never joined")
        return self.create_resource(self.graphs, steps)

    def launch_graph(self, graph, handle):
        self.get_stream(handle)
        self.counts["graph launches"] += 1
        for step in self.graphs[graph]:
            step()


def _ranges_overlap(first_ranges, second_ranges):
    return any(a < b + m and b < a + n for a, n in first_ranges for b, m in second_ranges)
