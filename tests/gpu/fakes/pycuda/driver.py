import weakref

import numpy as np

from faults import Error, current, inject_faults  # noqa: F401

_live = weakref.WeakValueDictionary()  # allocations and streams, by address


@inject_faults(needs_context=False)
def init():
    pass


def get_driver_version():
    return 12060


class Context:
    @inject_faults(needs_context=False)
    def push(self):
        current.depth = getattr(current, "depth", 0) + 1

    def pop(self):
        current.depth -= 1


class Device:
    @inject_faults(needs_context=False)
    def __init__(self, number):
        pass

    def name(self):
        return "Fake"

    def compute_capability(self):
        return 8, 7

    @inject_faults(needs_context=False)
    def retain_primary_context(self):
        return Context()


class Stream:
    @inject_faults()
    def __init__(self):
        self._queued = []
        _live[id(self)] = self

    @property
    def handle(self):
        return id(self)

    @inject_faults()
    def synchronize(self):
        while self._queued:
            self._queued.pop(0)()


class DeviceAllocation:
    def __init__(self, size):
        self._bytes = np.zeros(size, np.uint8)
        _live[id(self)] = self

    def __int__(self):
        return id(self)


@inject_faults()
def mem_alloc(size):
    return DeviceAllocation(size)


@inject_faults()
def pagelocked_empty(shape, dtype):
    return np.zeros(shape, dtype)


@inject_faults()
def memcpy_htod_async(dest, src, stream):
    stream._queued.append(lambda: np.copyto(dest._bytes, src.reshape(-1).view(np.uint8)))


@inject_faults()
def memcpy_dtoh_async(dest, src, stream):
    stream._queued.append(lambda: np.copyto(dest.reshape(-1).view(np.uint8), src._bytes))
