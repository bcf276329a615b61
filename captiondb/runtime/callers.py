"""Who is calling, read from the stack. No other module looks at it.

PyTorch gives a dataset a bare index, with no word of whether a `Subset` has stored it or a
DataLoader is counting up. Accelerate calls `set_epoch` as a user would, and wraps a batch sampler
without telling it. The stack is the only evidence of these. Classes are known by their names, so
that no library is imported for this.
"""

import sys
from collections.abc import Iterator
from itertools import count
from types import FrameType
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

_ACCELERATE = "accelerate.data_loader"
_FETCHER = "torch.utils.data._utils.fetch"
# Their samplers and wrappers of samplers are known. A user's own may do anything.
_LIBRARIES = (
    "torch",
    "torchdata",
    "accelerate",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
)


class Indexer(NamedTuple):
    """Where the indices that a dataset is asked for come from.

    The `kind` is "sequence" for the user's own indexing and for a DataLoader that counts up. It is
    "whole" for a sampler that treats all indices alike, "holder" for something that is known to
    keep indices from one epoch to the next, and "unknown" for any other sampler.
    """

    kind: Literal["sequence", "whole", "holder", "unknown"] = "sequence"
    name: str = ""  # of the sampler's or the holder's class
    in_stored_order: bool = False  # A DataLoader is reading, and nothing of its own shuffles.
    length: int | None = None  # of the DataLoader's dataset, if that is someone's wrapper
    seed: int = 0  # new in each pass of a DataLoader, and the same in all its workers
    trainer_epoch: int | None = None  # of Accelerate's DataLoader, which does not always tell it


_passes: WeakKeyDictionary[Any, Indexer] = WeakKeyDictionary()  # by the DataLoader's fetcher
_worker_passes = count()
_spawned_by: Indexer | None = None


def indexer() -> Indexer:
    """Find out who is indexing the dataset that calls this."""
    holder, found = None, Indexer()
    for frame in _frames(sys._getframe(1)):
        name = frame.f_code.co_name
        if name in ("__getitem__", "__getitems__"):
            owner = frame.f_locals.get("self")
            if _is_a(owner, "Subset", "StackDataset"):
                holder = type(owner).__name__
        elif name == "fetch" and _module_of(frame) == _FETCHER:
            fetcher = frame.f_locals["self"]
            if fetcher not in _passes:  # Each pass has a new one, in persistent workers too.
                _passes[fetcher] = _new_pass(frame)
            found = _passes[fetcher]
            break
    if holder is None:
        return found
    return found._replace(kind="holder", name=holder, in_stored_order=False)


def _new_pass(fetch: FrameType) -> Indexer:
    """A forked worker still has its parent's stack, and a spawned one was told as it started."""
    found = _data_loader(fetch) or _spawned_by or Indexer()
    worker = sys.modules["torch.utils.data"].get_worker_info()
    if worker is None:
        return found
    passes, epoch = next(_worker_passes), found.trainer_epoch
    return found._replace(
        seed=worker.seed - worker.id + passes,
        trainer_epoch=None if epoch is None else epoch + passes,
    )


def _data_loader(start: FrameType) -> Indexer | None:
    """Describe the nearest DataLoader that is being iterated."""
    for frame in _frames(start):
        if _is_data_loader(frame):
            iterator = frame.f_locals["self"]
            epochs = (getattr(one, "iteration", None) for one in _accelerate_objects(frame))
            return _describe(iterator)._replace(
                seed=iterator._base_seed,
                trainer_epoch=next((epoch for epoch in epochs if epoch is not None), None),
            )
    return None


def _describe(iterator: Any) -> Indexer:
    if _is_a(iterator._dataset, "IterableDataset"):  # It does its own indexing.
        return Indexer()
    sampler = _innermost(iterator._index_sampler)
    name = type(sampler).__name__
    dataset = iterator._dataset
    is_ours = any(base.__module__.startswith("captiondb.") for base in type(dataset).__mro__)
    length = len(dataset) if hasattr(dataset, "__len__") and not is_ours else None
    if _is_a(sampler, "SubsetRandomSampler", "WeightedRandomSampler"):
        return Indexer("holder", name)
    if _is_a(sampler, "SequentialSampler") and _is_of_a_library(sampler):
        return Indexer("sequence", name, True, length)
    if _is_a(sampler, "RandomSampler", "DistributedSampler") and _is_of_a_library(sampler):
        return Indexer("whole", name, not getattr(sampler, "shuffle", True), length)
    return Indexer("unknown", name)


def _innermost(sampler: Any) -> Any:
    """The sampler that chooses the indices, under those that batch, shard or skip them."""
    while _is_of_a_library(sampler):
        inside = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
        inside.append(getattr(getattr(sampler, "dataset", None), "_sampler", None))  # Lightning's
        inner = next((one for one in inside if one is not None), None)
        if inner is None:
            break
        sampler = inner
    return sampler


class SpawningLoader:
    """Pickle one for a worker that is being spawned, and it learns of its DataLoader."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_spawned_by, (_data_loader(sys._getframe(1)),)


def _set_spawned_by(loader: Indexer | None) -> None:
    global _spawned_by
    _spawned_by = loader


def is_prefetching() -> bool:
    """Whether a DataLoader is filling its workers' queues, before anyone has asked for a batch."""
    frames = _frames(sys._getframe(1))
    return any(frame.f_code.co_name == "_reset" and _is_data_loader(frame) for frame in frames)


def is_a_trainer() -> bool:
    """Whether the call comes from Accelerate's DataLoader, which Hugging Face's Trainer uses."""
    return any(_module_of(frame) == _ACCELERATE for frame in _frames(sys._getframe(1)))


def is_sharded_by_accelerate() -> bool:
    """Whether a caller is one of Accelerate's wrappers that share batches among processes.

    `prepare` wraps the batch sampler of every DataLoader, and has no switch for one that is split
    already. Accelerate's global state is the same when a DataLoader is rightly left out of it.
    """
    # A BatchSamplerShard has the count itself, and a DataLoaderDispatcher in its state.
    states = (getattr(one, "state", one) for one in _accelerate_objects(sys._getframe(1)))
    return any(getattr(state, "num_processes", 1) > 1 for state in states)


def _accelerate_objects(start: FrameType) -> Iterator[Any]:
    frames = (frame for frame in _frames(start) if _module_of(frame) == _ACCELERATE)
    return (frame.f_locals.get("self") for frame in frames)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_data_loader(frame: FrameType) -> bool:
    """The module is checked first: reading a frame's locals keeps them alive as long as it is."""
    is_torch = _module_of(frame).startswith(("torch.utils.data.", "torchdata."))
    return is_torch and _is_a(frame.f_locals.get("self"), "_BaseDataLoaderIter")


def _is_a(value: Any, *torch_names: str) -> bool:
    for base in type(value).__mro__:
        if base.__name__ in torch_names and base.__module__.startswith("torch"):
            return True
    return False


def _is_of_a_library(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in _LIBRARIES
