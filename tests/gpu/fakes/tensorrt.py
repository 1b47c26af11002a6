import enum
import os

import numpy as np
from pycuda.driver import _live

from eyepost.inference.backends.cpu import open_session
from faults import get_injected_fault, inject_faults

__version__ = os.environ.get("FAKE_TENSORRT_VERSION", "10.16.1")
_PLAN_HEADER = f"plan for {__version__}\n".encode()

NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 3})
MemoryPoolType = enum.Enum("MemoryPoolType", ["WORKSPACE"])
TensorIOMode = enum.Enum("TensorIOMode", ["INPUT", "OUTPUT"])
DataType = enum.Enum("DataType", {"UINT8": "tensor(uint8)", "FLOAT": "tensor(float)"})


def nptype(kind):
    return np.uint8 if kind is DataType.UINT8 else np.float32


class Logger:
    ERROR = 1

    def __init__(self, severity):
        pass


class INetworkDefinition:
    _graph = None


class OnnxParser:
    num_errors = 1

    @inject_faults()
    def __init__(self, network, logger):
        self._network = network

    @inject_faults(False)
    def parse(self, model):
        self._network._graph = model
        return True

    def get_error(self, index):
        return "an operator is not supported"


class ITimingCache:
    def __init__(self, saved):
        self._saved = saved

    @inject_faults(None)
    def serialize(self):
        return memoryview(self._saved + b"timed;")


class IBuilderConfig:
    @inject_faults()
    def set_memory_pool_limit(self, pool, pool_size):
        pass

    @inject_faults(None)
    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(serialized_timing_cache)

    @inject_faults(False)
    def set_timing_cache(self, cache, ignore_mismatch):
        return True


class Builder:
    @inject_faults()
    def __init__(self, logger):
        pass

    @inject_faults(None)
    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    @inject_faults(None)
    def create_builder_config(self):
        return IBuilderConfig()

    @inject_faults(None)
    def build_serialized_network(self, network, config):
        return memoryview(_PLAN_HEADER + network._graph)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._addresses = engine, {}

    @inject_faults(False)
    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    @inject_faults(False)
    def execute_async_v3(self, stream_handle):
        _live[stream_handle]._queued.append(self._run_session)
        return True

    def _run_session(self):
        session, memory = (
            self._engine._session,
            {name: _live[address]._bytes for name, address in self._addresses.items()},
        )
        outputs = session.run(None, {"pixels": memory["pixels"].reshape(session.get_inputs()[0].shape)})
        error = np.float32(2 * (get_injected_fault(self._engine._precision) == "wrong"))
        for tensor, values in zip(session.get_outputs(), outputs, strict=True):
            memory[tensor.name][:] = (values + error).reshape(-1).view(np.uint8)


class ICudaEngine:
    def __init__(self, graph):
        self._session = open_session(graph, 1, fuse=False)
        self._precision = "int8" if b"QuantizeLinear" in graph else "fp16"
        self._tensors = {tensor.name: tensor for tensor in (*self._session.get_outputs(), *self._session.get_inputs())}

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    @inject_faults(None)
    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_shape(self, name):
        return self._tensors[name].shape

    def get_tensor_dtype(self, name):
        return DataType(self._tensors[name].type)

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name == "pixels" else TensorIOMode.OUTPUT

    @inject_faults(None)
    def create_execution_context(self):
        return IExecutionContext(self)


class Runtime:
    @inject_faults()
    def __init__(self, logger):
        pass

    @inject_faults(None)
    def deserialize_cuda_engine(self, serialized_engine):
        return (
            ICudaEngine(serialized_engine[len(_PLAN_HEADER) :]) if serialized_engine.startswith(_PLAN_HEADER) else None
        )
