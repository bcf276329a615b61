"""A DataLoader worker's batches, rendered in shared memory that is used again.

PyTorch copies a worker's samples into a fresh shared block, which the kernel must first zero. Here
the samples are rows of a block that is shared already, and the default collate gives that block as
the batch. It is used again only once nothing in either process views it, so a batch that the user
keeps never changes.
"""

import mmap
import os
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing import get_sharing_strategy
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import (
    collate_int_fn,
    collate_tensor_fn,
    default_collate_fn_map,
)

from captiondb.columns.reading import new_buffer
from captiondb.images.encoded import Pixels
from captiondb.runtime.callers import has_known_collate
from captiondb.runtime.shared_memory import shared_block

# A block's first byte says whether the main process has it. Its values start at `_START`.
_HOME, _AWAY, _KEPT = range(3)
_START = 64
_LEAST_BYTES = 1 << 17  # A smaller array is not worth a file descriptor.
_MOST_BLOCKS, _SPARE_BLOCKS = 24, 4


class _Block:
    """A worker's side of one block."""

    def __init__(self, size: int) -> None:
        self.room = 1 << (size - 1).bit_length()  # Pages that are never touched take no memory.
        self.memory = shared_block(_START + self.room)
        self.address = np.frombuffer(self.memory.buffer, np.uint8).ctypes.data + _START
        self.views: list[weakref.ref[Pixels]] = []  # the samples', and then the batch's

    def view(self, size: int) -> Pixels:
        values = np.frombuffer(self.memory.buffer, np.uint8, size, _START)
        self.views.append(weakref.ref(values))
        return values

    def viewers(self) -> int:
        return sum(view() is not None for view in self.views)

    @property
    def is_free(self) -> bool:
        return not self.viewers() and self.memory.buffer[0] == _HOME


_blocks: list[_Block] = []  # in a worker, the latest last
_received: dict[int, mmap.mmap] = {}  # in the main process, by their ids


def is_usable() -> bool:
    """Whether samples that are made now may share memory with their batch.

    A user's own collate may change the one and then read the other. Whoever has chosen the other
    sharing strategy keeps more batches than there are file descriptors.
    """
    is_sent = get_worker_info() is not None and get_sharing_strategy() == "file_descriptor"
    return is_sent and has_known_collate()


def allocate(size: int) -> Pixels:
    if size < _LEAST_BYTES:
        return new_buffer(size)
    if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:  # in this worker alone
        default_collate_fn_map[torch.Tensor] = _stacked
    if default_collate_fn_map[int] is collate_int_fn:
        default_collate_fn_map[int] = lambda values, **_: torch.tensor(values).as_subclass(_Small)
    free = [block for block in _blocks if block.is_free]
    block = next((one for one in reversed(free) if size <= one.room < 4 * size), None) or _Block(
        size
    )
    gone = {block, *free[:-_SPARE_BLOCKS]}
    _blocks[:] = [*(one for one in _blocks[1 - _MOST_BLOCKS :] if one not in gone), block]
    block.views = []
    return block.view(size)


class _Batch(torch.Tensor):
    """A whole block as a tensor. It arrives in the main process as a plain one."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl


class _Small(torch.Tensor):
    """Ids or tokens. They go through the pipe, which is quicker than to hand over a descriptor."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl


def _block_at(tensor: torch.Tensor) -> _Block | None:
    return next((block for block in _blocks if block.address == tensor.data_ptr()), None)


def rejoined(tensors: Sequence[torch.Tensor], shape: Sequence[int]) -> torch.Tensor | None:
    """The tensors end to end in this shape, with no copy, if that is how they lie in a block."""
    first = tensors[0]
    if not _blocks or (block := _block_at(first)) is None or len(block.views) > 1:
        return None
    end = block.address
    for tensor in tensors:
        is_alike = isinstance(tensor, torch.Tensor) and tensor.dtype == first.dtype
        if not (is_alike and tensor.data_ptr() == end and tensor.is_contiguous()):
            return None
        end += tensor.nbytes
    if end == block.address or end - block.address != np.prod(shape) * first.itemsize:
        return None
    values = torch.from_numpy(block.view(end - block.address))
    return values.view(first.dtype).view(*shape).as_subclass(_Batch)


def _stacked(tensors: Sequence[torch.Tensor], **options: Any) -> Any:
    first, batch = tensors[0], None
    is_plain = type(first) is torch.Tensor and first.layout == torch.strided and not first.is_nested
    if is_plain and all(getattr(tensor, "shape", None) == first.shape for tensor in tensors):
        is_small = first.is_cpu and len(tensors) * first.nbytes < _LEAST_BYTES
        if is_small and all(tensor.dtype == torch.int64 for tensor in tensors):
            return torch.stack(list(tensors)).as_subclass(_Small)
        batch = rejoined(tensors, (len(tensors), *first.shape))
    return collate_tensor_fn(tensors, **options) if batch is None else batch


def _send(batch: _Batch) -> Any:
    """Samples that the worker still has must not change with the batch, so then it is copied."""
    block = _block_at(batch)
    if not (
        block and block.viewers() == 1 and block.memory.buffer[0] == _HOME and batch.is_contiguous()
    ):
        return _as_it_is, (batch.clone(),)
    block.memory.buffer[0] = _AWAY
    return _receive, (DupFd(block.memory.fd), batch.nbytes, batch.dtype, tuple(batch.shape))


def _copied(values: Any) -> torch.Tensor:
    return torch.tensor(values)


def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _receive(handle: Any, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    with open(handle.detach(), "r+b", buffering=0) as file:  # noqa: PTH123
        memory = mmap.mmap(file.fileno(), _START + size)
    values = np.frombuffer(memory, np.uint8, size, _START)
    _received[id(memory)] = memory
    weakref.finalize(values, _give_back, memory, os.getpid()).atexit = False
    return torch.from_numpy(values).view(dtype).view(shape)


def _give_back(memory: mmap.mmap, owner: int) -> None:
    del _received[id(memory)]
    if owner == os.getpid() and memory[0] == _AWAY:
        memory[0] = _HOME


def _keep_received() -> None:
    """A forked child may go on viewing a batch after this process has dropped it."""
    for memory in list(_received.values()):
        memory[0] = _KEPT


ForkingPickler.register(_Batch, _send)
ForkingPickler.register(_Small, lambda small: (_copied, (small.numpy(),)))
os.register_at_fork(before=_keep_received, after_in_child=_blocks.clear)
