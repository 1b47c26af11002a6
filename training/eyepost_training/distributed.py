"""Wrappers for `torch.distributed` under `torchrun`, which also work in a single process.

Only rank 0 reads and writes the run directory, so machines need to share only the photos.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel


@contextmanager
def process_group() -> Iterator[None]:
    """Initialize the default process group, and select this rank's GPU, if `torchrun` started the process."""
    if "WORLD_SIZE" not in os.environ:
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group()
    try:
        yield
    finally:
        distributed.destroy_process_group()


def get_rank() -> int:
    """Return this process's rank; 0 without a process group."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of ranks; 1 without a process group."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def run_on_rank_zero[Value](function: Callable[[], Value]) -> Value:
    """Call `function` on rank 0 and broadcast its return value. Collective: every rank must call this."""
    result: list[Any] = [function() if get_rank() == 0 else None]
    if get_world_size() > 1:
        distributed.broadcast_object_list(result)
    return result[0]


def wrap_data_parallel(module: nn.Module) -> nn.Module:
    """Return `module` with its gradients averaged over the ranks. Collective: every rank must call this."""
    if get_world_size() == 1:
        return module
    # Each rank keeps its own buffers (batch statistics, running losses). A teacher never uses its backbone's head.
    return DistributedDataParallel(module, forward_sync_buffers=False, find_unused_parameters=True)
