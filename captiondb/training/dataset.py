"""`CaptionDataset`: training samples from a reader, with users' own code run reproducibly."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from captiondb.augment.crops import Crop
from captiondb.augment.recipe import Recipe, as_names, as_steps, as_views
from captiondb.augment.samples import Allocator, Levels, Samples, allocate
from captiondb.augment.steps import PixelStep
from captiondb.augment.tokens import Tokenizer
from captiondb.errors import UsageError, naming
from captiondb.images.operations.program import compile_program
from captiondb.reader import LmdbReader
from captiondb.runtime.arguments import check_flag, check_index
from captiondb.runtime.log import logger
from captiondb.runtime.native import compile_kernels
from captiondb.runtime.shared_memory import Once
from captiondb.runtime.text import call_text
from captiondb.sampling import order
from captiondb.sampling.population import Population
from captiondb.training.batching import SampleIndex, Step
from captiondb.training.collate import TOKEN_FIELDS, collate, collate_padded, padded_alike, rows
from captiondb.training.columns import checked_columns
from captiondb.training.mix import Mix
from captiondb.training.sampler import BatchSampler
from captiondb.training.schedule import Schedule

# The index that a subclass's `__getitem__` is serving, in case it passes on another.
_serving: ContextVar[Any] = ContextVar("serving", default=None)


class CaptionDataset(Dataset[Any]):
    """Samples `{"image", "image_id", "caption"}`, decoding only what each crop needs.

    Once an epoch is set, a sample depends on the reader's seed, the epoch and the record, and on
    nothing else. Until then it draws on torch's generator.

    The image's steps are `crop` (or a dict of named crops), `flip`, `augment` and
    `transform(image)`. The caption's are the choice, left and right,
    `caption_transform(caption, rng)` and dropout. Then come `process(sample, rng)`, which may
    return anything, and `tokenizer`. `flip` and `augment` may be dicts too, by the views' names.

    `include` may name the columns of a joined reader, and only those are read. With `image=False`
    no image is: the crop still decides the buckets, and the box of any joined picture.
    """

    _joined: tuple[str, ...] = ()  # the names of the included columns

    def __init__(
        self,
        reader: LmdbReader | Mix,
        *,
        crop: Crop | Mapping[str, Crop | None] | None = None,
        flip: float | Mapping[str, float] = 0.0,
        augment: Sequence[PixelStep] | Mapping[str, Sequence[PixelStep]] | None = None,
        caption: str = "random",
        swap_left_right: bool = True,
        caption_transform: Callable[[str, np.random.Generator], str] | None = None,
        caption_dropout: float = 0.0,
        include: Iterable[str] = (),
        image: bool = True,
        transform: Callable[[torch.Tensor], Any] | None = None,
        process: Callable[[dict[str, Any], np.random.Generator], Any] | None = None,
        tokenizer: Any = None,
        max_length: int | None = None,
        pad_id: int | None = None,
        padding: str = "max_length",
    ) -> None:
        if not isinstance(reader, LmdbReader | Mix):
            raise TypeError(f"reader must be an LmdbReader or a Mix, not a {type(reader).__name__}")
        if isinstance(reader, Mix) and type(reader).__getitem__ is not Mix.__getitem__:
            raise TypeError("training would bypass a Mix's __getitem__: override its readers'")
        hooks = {"transform": transform, "process": process, "caption_transform": caption_transform}
        for name, hook in hooks.items():
            if hook is not None and not callable(hook):
                raise TypeError(f"{name} must be callable, not {hook!r}")
        if tokenizer is None and (max_length, pad_id, padding) != (None, None, "max_length"):
            raise UsageError("max_length, pad_id and padding need a tokenizer")
        check_flag("image", image)
        if transform is not None and not image:
            raise UsageError("transform is given the image, which image=False leaves out")
        self.reader, views = reader, as_views(crop)
        self._recipe = Recipe(
            views,
            flip,
            caption,
            bool(swap_left_right),
            caption_dropout,
            as_names(include),
            caption_transform,
            as_steps(augment, views),
            image,
        )
        if self._recipe.include:
            tokens = () if tokenizer is None else TOKEN_FIELDS
            self._joined = tuple(checked_columns(self._recipe, self._population(), tokens))
        self._transform, self._process = transform, process
        self._tokenizer = (
            None if tokenizer is None else Tokenizer(tokenizer, max_length, pad_id, padding)
        )
        self._uncaptioned, self._unmarked = Once(), Once()
        if self._recipe.has_program:
            compile_program()

    def __len__(self) -> int:
        return len(self.reader)

    def __repr__(self) -> str:
        tokens = {} if self._tokenizer is None else self._tokenizer.arguments()
        settings = self._recipe.arguments() | self._hooks() | tokens
        return call_text(type(self).__name__, self.reader, **settings)

    def __getitem__(self, index: int) -> Any:
        return self._fetch([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not CaptionDataset.__getitem__:
            samples = [self._through_override(index) for index in indices]
        else:
            samples = self._fetch(indices) if len(indices) else []
        if samples and self._tokenizer is not None and self._tokenizer.to_longest:
            return padded_alike(self._tokenizer, samples)
        return samples

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order and augmentation. Running DataLoader workers see it."""
        self.reader.set_epoch(epoch)

    def batch_sampler(
        self,
        batch_size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
    ) -> BatchSampler:
        """`Loader`'s schedule, with an epoch of its own, for a DataLoader's `batch_sampler`."""
        return BatchSampler(Schedule(self, batch_size, rank, world_size, drop_last))

    @property
    def collate(self) -> Callable[[Sequence[Any]], Any]:
        """A `collate_fn` that leaves `extra` and `caption="all"` as lists, one entry per sample."""
        if self._tokenizer is not None and self._tokenizer.to_longest:
            return partial(collate_padded, self._tokenizer, joined=self._joined)
        return partial(collate, joined=self._joined) if self._joined else collate

    def _hooks(self) -> dict[str, Any]:
        """The user's functions, by the names of their arguments."""
        return {
            "caption_transform": self._recipe.caption_transform,
            "transform": self._transform,
            "process": self._process,
            "tokenizer": None if self._tokenizer is None else self._tokenizer.wrapped,
        }

    @property
    def _runs_user_code(self) -> bool:
        """If so, threads are no use: it holds the GIL and needs the global generators."""
        return (
            self._transform is not None
            or self._process is not None
            or type(self).__getitem__ is not CaptionDataset.__getitem__
            or type(self).__getitems__ is not CaptionDataset.__getitems__
            or self._population().runs_user_code
        )

    def _population(self) -> Population:
        return self.reader.__captiondb_population__()

    def _through_override(self, index: int) -> Any:
        token = _serving.set(index)
        try:
            return self._with_valid(self[index], getattr(index, "valid", None))
        finally:
            _serving.reset(token)

    def _fetch(self, indices: Sequence[int]) -> list[Any]:
        population, shared = self._population(), self.reader.__captiondb_epoch__()
        numbers = np.array([check_index(index, population.count) for index in indices])
        if isinstance(indices[0], SampleIndex):
            step = Step.of(numbers, indices)
        elif isinstance(served := _serving.get(), SampleIndex):
            step = Step.of(numbers, [served] * len(numbers))
        else:
            step = Step(numbers, shared.shuffle_seed, shared.epoch)
        samples = self._plan(population, step)
        samples.render_all()
        made = rows(samples)
        if self._transform is None and self._process is None:
            return made
        with nullcontext() if step.epoch is None else globals_restored():
            return self._hooked(made, samples, seeded=step.epoch is not None)

    def _plan(
        self,
        population: Population,
        step: Step,
        allocator: Allocator = allocate,
        levels: Levels | None = None,
    ) -> Samples:
        """Everything but the pixels and the hooks. Any thread may call it."""
        draws, count = step.draws(population), len(step.indices)
        randomness = _fresh_keys(count) if step.epoch is None else step.epochs or step.epoch
        samples = Samples(self._recipe, population, draws, randomness, allocator, levels)
        if step.valid is not None:
            samples.fields["valid"] = step.valid
        if self._process is None and self._tokenizer is not None:
            samples.fields |= self._tokenized(samples)
        for head, source in zip(samples.heads, draws.sources.tolist(), strict=True):
            if not head.captions and self._uncaptioned.first():
                logger.warning(
                    "{}: image_id {!r} has no caption, so it and any like it get an empty one.",
                    population.stores[source].name,
                    head.image_id,
                )
        return samples

    def _tokenized(self, samples: Samples) -> dict[str, Any]:
        try:
            return self._token_columns(samples.fields["caption"])
        except Exception:
            for head, caption in zip(samples.heads, samples.fields["caption"], strict=True):
                try:  # one by one, to find out which
                    self._token_columns([caption])
                except Exception as error:
                    raise naming(error, head.image_id) from error
            raise

    def _token_columns(self, captions: list[Any]) -> dict[str, Any]:
        assert self._tokenizer is not None
        if isinstance(captions[0], str):
            return dict(zip(TOKEN_FIELDS, self._tokenizer(captions), strict=True))
        columns = self._tokenizer([text for several in captions for text in several])
        counts = list(map(len, captions))
        each = ([part.clone() for part in torch.from_numpy(own).split(counts)] for own in columns)
        return dict(zip(TOKEN_FIELDS, each, strict=True))

    def _hooked(self, made: list[dict[str, Any]], samples: Samples, seeded: bool) -> list[Any]:
        seed = seed_globals if seeded else lambda key: None
        results = []
        for sample, head, key in zip(made, samples.heads, samples.keys.tolist(), strict=True):
            try:
                if self._transform is not None:
                    for number, name in enumerate(self._recipe.views):
                        seed(order.key("transform", key, number))
                        sample[name] = self._transform(sample[name])
                if self._process is not None:
                    seed(order.key("process", key))
                    valid = sample.get("valid")
                    result = self._process(sample, np.random.default_rng(key))
                    sample = self._with_tokens(self._with_valid(result, valid))
            except Exception as error:
                raise naming(error, head.image_id) from error
            results.append(sample)
        return results

    def _with_valid(self, result: Any, valid: bool | None) -> Any:
        if valid is not None and isinstance(result, MutableMapping):
            result.setdefault("valid", valid)
        elif valid is False and self._unmarked.first():
            logger.warning(
                "Batches hold padding, and a {} has no place for `valid`. Return a dict, or pass "
                "sample['valid'] on yourself.",
                type(result).__name__,
            )
        return result

    def _with_tokens(self, result: Any) -> Any:
        if self._tokenizer is not None:
            if not (isinstance(result, MutableMapping) and "caption" in result):
                raise TypeError("with a tokenizer, process must return a dict that has a 'caption'")
            for name, column in self._token_columns([result["caption"]]).items():
                result[name] = torch.as_tensor(column[0])
        return result


def _fresh_keys(count: int) -> order.RandomKeys:
    """From the generator itself: `torch.initial_seed()` never changes in a persistent worker."""
    return torch.randint(2**63 - 1, (count,), device="cpu").numpy().astype(np.uint64)


def seed_globals(key: int) -> None:
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)  # `torch.manual_seed` would reseed every GPU too.


@contextmanager
def globals_restored(key: int | None = None) -> Iterator[None]:
    """Leave the generators of Python, NumPy and torch as they were. `key` seeds them first."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        if key is not None:
            seed_globals(key)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


compile_kernels()  # Now, so that forked workers inherit the code and none of them compiles.
