"""Who is calling, read from the stack. No other module looks at it.

PyTorch gives a dataset a bare index, with no word of whether a `Subset` has stored it or a
DataLoader is counting up. Accelerate calls `set_epoch` as a user would, and wraps a batch sampler
without telling it. The stack is the only evidence of these. Classes are known by their names, so
that no library is imported for this.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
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
    keep some indices from one epoch to the next, and "unknown" for anything else that may.
    """

    kind: Literal["sequence", "whole", "holder", "unknown"] = "sequence"
    name: str = ""  # of the sampler's or the holder's class
    in_stored_order: bool = False  # A DataLoader is reading, and nothing of its own shuffles.
    seed: int = 0  # new in each pass of a DataLoader, and the same in all its workers
    trainer_epoch: int | None = None  # of Accelerate's DataLoader, which does not always tell it
    kept: dict[Any, Any] | None = None  # for whatever must stay the same throughout the pass
    is_first_of_worker: bool = False  # The pass began as this worker process was started.


_loaders: WeakKeyDictionary[Any, Indexer] = WeakKeyDictionary()  # by the DataLoader's iterator
_passes: WeakKeyDictionary[Any, Indexer] = WeakKeyDictionary()  # by its fetcher
_repeats: WeakKeyDictionary[Any, Counter[int]] = WeakKeyDictionary()  # of each sampler's epochs
_worker_passes = count()
_spawned_by: Indexer | None = None


def indexer(length: int) -> Indexer:
    """Find out who is indexing the dataset that calls this, which has `length` indices."""
    wrapper: dict[str, Any] = {}
    for frame in _frames(sys._getframe(1)):
        name = frame.f_code.co_name
        if name in ("__getitem__", "__getitems__") and not wrapper:
            if not _module_of(frame).startswith("captiondb."):
                wrapper = _wrapper(frame.f_locals.get("self"), length)
        elif name == "fetch" and _module_of(frame) == _FETCHER:
            fetcher = frame.f_locals["self"]
            if fetcher not in _passes:  # Each pass has a new one, in persistent workers too.
                _passes[fetcher] = _new_pass(frame)
            return _passes[fetcher]._replace(**wrapper)
    return Indexer(**wrapper)


def has_known_collate() -> bool:
    """Whether a DataLoader is asking, whose `collate_fn` is PyTorch's default or one of ours."""
    for frame in _frames(sys._getframe(1)):
        if frame.f_code.co_name == "fetch" and _module_of(frame) == _FETCHER:
            collate_fn = frame.f_locals["self"].collate_fn
            module = getattr(getattr(collate_fn, "func", collate_fn), "__module__", None)
            return str(module).startswith(("torch.utils.data.", "captiondb."))
    return False


def _wrapper(dataset: Any, length: int) -> dict[str, Any]:
    """What a dataset around ours changes of the `Indexer`. One of another length has a mapping."""
    name = type(dataset).__name__
    if _is_a(dataset, "Subset", "StackDataset"):
        return {"kind": "holder", "name": name, "in_stored_order": False}
    if _is_a(dataset, "ConcatDataset") or not hasattr(dataset, "__len__") or len(dataset) == length:
        return {}
    return {"kind": "holder" if len(dataset) < length else "unknown", "name": name}


def _new_pass(fetch: FrameType) -> Indexer:
    """A forked worker still has its parent's stack, and a spawned one was told as it started."""
    found = _data_loader(fetch) or _spawned_by
    worker = sys.modules["torch.utils.data"].get_worker_info()
    if found is None:  # Nothing of ours was pickled for this worker.
        found = Indexer(seed=0 if worker is None else worker.seed - worker.id)
    elif not found.name:
        return found
    if worker is None:
        return found._replace(kept={})
    passes, epoch = next(_worker_passes), found.trainer_epoch
    return found._replace(
        seed=found.seed + passes,
        trainer_epoch=None if epoch is None else epoch + passes,
        kept={},
        is_first_of_worker=passes == 0,
    )


def _data_loader(start: FrameType) -> Indexer | None:
    """Describe the nearest DataLoader that is being iterated."""
    frame = next(filter(_is_data_loader, _frames(start)), None)
    if frame is None:
        return None
    iterator = frame.f_locals["self"]
    if iterator not in _loaders:
        epochs = (getattr(one, "iteration", None) for one in _accelerate_objects(frame))
        trainer_epoch = next((epoch for epoch in epochs if epoch is not None), None)
        _loaders[iterator] = _describe(iterator, trainer_epoch)
    return _loaders[iterator]


def _describe(iterator: Any, trainer_epoch: int | None) -> Indexer:
    dataset = iterator._dataset
    if _is_a(dataset, "IterableDataset") or hasattr(dataset, "serves_a_loader"):
        return Indexer()  # Its sampler's indices are not those that reach us.
    *_, sampler = layers = list(_layers(iterator._index_sampler))
    shared = next((one for one in layers if _is_a(one, "DistributedSampler")), None)
    seed = iterator._base_seed if shared is None else _shared_seed(shared)
    found = Indexer("unknown", type(sampler).__name__, False, seed, trainer_epoch)
    is_list = isinstance(sampler, Sequence) or hasattr(sampler, "__array__")
    if is_list or _is_a(sampler, "SubsetRandomSampler", "WeightedRandomSampler"):
        return found._replace(kind="holder")
    if not _is_of_a_library(sampler):
        return found
    if _is_a(sampler, "SequentialSampler"):
        return found._replace(kind="sequence", in_stored_order=True)
    if _is_a(sampler, "RandomSampler", "DistributedSampler"):
        return found._replace(kind="whole", in_stored_order=not getattr(sampler, "shuffle", True))
    return found


def _shared_seed(sampler: Any) -> int:
    """One that all ranks have: the sampler's epoch, and how often that has been used before."""
    epoch = int(getattr(sampler, "epoch", 0))
    repeats = _repeats.setdefault(sampler, Counter())
    repeats[epoch] += 1
    return epoch + ((repeats[epoch] - 1) << 32)


def _layers(sampler: Any) -> Iterator[Any]:
    """Those that batch, shard or skip indices, and last the sampler that chooses them."""
    while sampler is not None:
        yield sampler
        if not _is_of_a_library(sampler):
            return
        inside = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
        inside.append(getattr(getattr(sampler, "dataset", None), "_sampler", None))  # Lightning's
        sampler = next((one for one in inside if one is not None), None)


def _before_fork() -> None:
    """Only the parent can count a sampler's passes."""
    _data_loader(sys._getframe())


os.register_at_fork(before=_before_fork)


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
