"""The way of finished batches to their device, and their normalisation there."""

import copy
import copyreg
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from captiondb.errors import UsageError
from captiondb.images.encoded import Pixels
from captiondb.images.operations.cells import Levels
from captiondb.images.operations.program import compile_program
from captiondb.pipeline.processors import ImageProcessor
from captiondb.pipeline.recipe import Recipe
from captiondb.pipeline.render import BufferPool, Renderer
from captiondb.runtime.arguments import check_choice
from captiondb.training.collate import leaves

Label = TypeVar("Label")
Channels = float | Sequence[float]

_BITS = {2: torch.int16, 4: torch.int32}  # by a type's size in bytes


class Delivery:
    """Gives finished batches in their order, on `device`, normalised and in the type asked for."""

    def __init__(
        self,
        recipe: Recipe,
        device: torch.device | str | int | None,
        mean: Channels | None,
        std: Channels | None,
        dtype: Any,
        output: str,
    ) -> None:
        check_choice("output", output, ("torch", "numpy"))
        self._to_numpy = output == "numpy"
        if self._to_numpy and (str(device) not in ("None", "cpu") or dtype == torch.bfloat16):
            raise UsageError("NumPy has no devices and no bfloat16: drop output='numpy', or them")
        self._processor = recipe.image_processor
        self._views = list(recipe.views)
        if self._processor is not None and (mean is not None or std is not None):
            raise UsageError(
                "image_processor normalises by its own image_mean and image_std: drop mean and std"
            )
        self._device = None if device is None else torch.device(device)
        self.pins = self._device is not None and self._device.type == "cuda"
        # `is_available` starts the driver, after which a forked rank cannot use CUDA.
        if self.pins and not torch.cuda.device_count():
            raise UsageError(f"device is {device!r}, and PyTorch finds no CUDA device")
        if dtype in (np.float16, np.float32, np.float64):
            dtype = torch.from_numpy(np.empty(0, dtype)).dtype
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        self._normalises = any(value is not None for value in (mean, std, dtype))
        self._mean, self._std = _channels("mean", mean, 0.0), _channels("std", std, 1.0)
        if not (self._std > 0).all():
            raise UsageError(f"std must be above 0, not {std!r}")
        self._off_scale = bool((self._mean > 1).any())
        self._dtype = dtype or torch.float32

    def arguments(self) -> dict[str, Any]:
        """For a repr. Those left at their defaults are None."""
        shown: dict[str, Any] = {"device": self._device and str(self._device)}
        if self._normalises:
            for name, values in (
                () if self._processor else (("mean", self._mean), ("std", self._std))
            ):
                shown[name] = [round(value, 6) for value in values.flatten().tolist()]
            shown["dtype"] = self._dtype
        return shown | {"output": "numpy" if self._to_numpy else None}

    def renderer(self, *, may_normalise: bool) -> Renderer:
        """One that draws into pinned memory for a GPU, and for the CPU normalises if it can."""
        device = self.pinned_for()
        allocate = BufferPool() if device is None else partial(_pinned, device)
        may_normalise = may_normalise and self._normalises and self._dtype.itemsize in _BITS
        if self._processor is not None:
            family = self._processor.family
            if family is None or not may_normalise:
                return Renderer(allocate)
            return Renderer(allocate, _levels(torch.from_numpy(family.levels).to(self._dtype)))
        on_cpu = self._device is None or self._device.type == "cpu"
        if not (may_normalise and on_cpu):
            return Renderer(allocate)
        compile_program()
        table = self._normalised(torch.arange(256, dtype=torch.uint8, device="cpu").repeat(3, 1, 1))
        return Renderer(allocate, _levels(table[:, 0]))

    def pinned_for(self) -> torch.device | None:
        """The GPU that batches go to, by its number."""
        if self._device is None or not self.pins:
            return None
        if self._device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return self._device

    def deliver(
        self, batches: Iterator[tuple[Label, Any]], renderer: Renderer
    ) -> Iterator[tuple[Label, Any]]:
        """Do what the renderer has left undone."""
        if device := self.pinned_for():
            return self._overlapped(batches, device)
        is_normalised = renderer.levels is not None
        return ((label, self._finished(batch, is_normalised)) for label, batch in batches)

    def _overlapped(
        self, batches: Iterator[tuple[Label, Any]], device: torch.device
    ) -> Iterator[tuple[Label, Any]]:
        """Copy each batch on a stream of its own while the model works on the one before.

        Each call to CUDA is made with `device` current. Otherwise it would start a context on GPU
        0, as leaving `torch.cuda.stream` does by going back to the current device's stream.
        """
        with torch.cuda.device(device):
            stream = _copy_stream(device)

        def pinned(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:  # A user's function may still be making it.
                stream.wait_stream(torch.cuda.current_stream(tensor.device))
            return tensor if tensor.is_cuda or tensor.is_pinned() else tensor.pin_memory()

        def send(label: Label, batch: Any) -> tuple[Label, Any, Any, Any]:
            with torch.cuda.device(device):
                batch = map_tensors(batch, pinned)
                with torch.cuda.stream(stream):
                    return label, self._finished(batch), stream.record_event(), batch

        for label, batch, copied, _on_host in prefetch_one(send(*item) for item in batches):
            # Torch cannot tell that memory seen through NumPy is still being read, so it is held
            # until the copy is over. That was started a whole step ago.
            with torch.cuda.device(device):
                copied.synchronize()
                batch = map_tensors(batch, partial(_used_by, torch.cuda.current_stream(device)))
            yield label, batch

    def _finished(self, batch: Any, is_normalised: bool = False) -> Any:
        if self._device is not None:
            batch = map_tensors(
                batch, lambda tensor: tensor.to(self._device, non_blocking=self.pins)
            )
        if self._normalises and self._processor is not None:
            batch = self._processed_in_dtype(batch, self._processor)
        elif self._normalises:
            views = [name for name in self._views if isinstance(batch, Mapping) and name in batch]
            if not views:
                raise TypeError(
                    f"mean, std and dtype need a batch that is a dict with {self._views}. They "
                    "change only images, so leave them out if the dataset has image=False, or if "
                    "your process or collate_fn returns something else."
                )
            if not is_normalised:
                for name in views:
                    batch[name] = map_tensors(batch[name], self._normalised)
        return map_tensors(batch, _as_numpy) if self._to_numpy else batch

    def _processed_in_dtype(self, batch: Any, processor: ImageProcessor) -> Any:
        """Joined columns keep their types, as they do beside any image."""
        if not isinstance(batch, MutableMapping):
            return map_tensors(batch, self._in_dtype)
        for name in list(batch):
            if name in processor.names or name.startswith("pixel_values"):
                batch[name] = map_tensors(batch[name], self._in_dtype)
        return batch

    def _in_dtype(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

    def _normalised(self, images: torch.Tensor) -> torch.Tensor:
        """As torchvision's ToTensor and Normalize do it, in at least 32 bits."""
        if self._mean.device != images.device:
            self._mean, self._std = self._mean.to(images.device), self._std.to(images.device)
        working = torch.float64 if self._dtype == torch.float64 else torch.float32
        values = images.to(working, copy=True)
        if images.dtype == torch.uint8:
            if self._off_scale:
                raise UsageError("mean and std are on a scale of 0 to 1: divide them by 255")
            values /= 255
        return values.sub_(self._mean).div_(self._std).to(self._dtype)


def _levels(table: torch.Tensor) -> Levels:
    return Levels(
        table.view(_BITS[table.itemsize]).numpy(), str(table.dtype).removeprefix("torch.")
    )


def _pinned(device: torch.device, size: int) -> Pixels:
    with torch.cuda.device(device):  # A new thread would start a context on GPU 0.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def _as_numpy(tensor: torch.Tensor) -> Any:
    """NumPy lacks bfloat16 and the 8-bit floats, all of whose values a float32 can hold."""
    is_narrow = tensor.is_floating_point() and tensor.dtype.itemsize < 4
    return (tensor.float() if is_narrow and tensor.dtype != torch.float16 else tensor).numpy()


@cache
def _copy_stream(device: torch.device) -> Any:
    """One for good: the allocator keeps a pool of memory for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _channels(name: str, values: Channels | None, default: float) -> torch.Tensor:
    numbers = np.asarray(default if values is None else values, np.float32).reshape(-1, 1, 1)
    if len(numbers) not in (1, 3):
        raise UsageError(f"{name} must be one number or three, not {values!r}")
    if not np.isfinite(numbers).all():
        raise UsageError(f"{name} must be finite, not {values!r}")
    return torch.from_numpy(numbers.copy())


def _used_by(stream: Any, tensor: torch.Tensor) -> torch.Tensor:
    """Keep the allocator from reusing the memory while that stream may still read it."""
    tensor.record_stream(stream)
    return tensor


def prefetch_one(items: Iterator[Label]) -> Iterator[Label]:
    """Make each item before the one before it is given. An error still comes in its turn."""
    held: list[Label] = []
    try:
        for item in items:
            yield from held
            held = [item]
    except Exception:
        yield from held
        raise
    yield from held


def map_tensors(value: Any, function: Callable[..., Any]) -> Any:
    """Copy a batch of any shape, with `function` applied to its tensors."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, PackedSequence):  # Its `batch_sizes` must stay on the CPU.
        data, *indices = map_tensors([value.data, *value[2:]], function)
        return PackedSequence(data, value.batch_sizes, *indices)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        changed.update({name: map_tensors(item, function) for name, item in value.items()})
        return changed
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map_tensors(item, function) for item in value)
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(item, function) for item in value)
    if isinstance(value, Mapping):
        return type(value)(map_tensors(dict(value), function))  # type: ignore[call-arg]
    if fields := _fields_of(value):
        value = copy.copy(value)
        for name, item in fields.items():
            object.__setattr__(value, name, map_tensors(item, function))  # It may be frozen.
    return value


def _fields_of(value: Any) -> dict[str, Any]:
    """Of a dataclass, or of another plain object that holds a tensor. A model is not one."""
    if callable(value):
        return {}
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    names = [*getattr(value, "__dict__", ()), *slots]
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    holds_a_tensor = any(isinstance(one, torch.Tensor) for one in leaves(fields))
    return fields if dataclasses.is_dataclass(value) or holds_a_tensor else {}
