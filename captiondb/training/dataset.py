"""`CaptionDataset`: training samples from a reader, with users' own code run reproducibly."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from captiondb.columns.joined import Column
from captiondb.errors import UsageError
from captiondb.images.operations.program import compile_program
from captiondb.pipeline.columns import column_rules, included_columns, with_checked_columns
from captiondb.pipeline.crops import Crop
from captiondb.pipeline.processors import ImageProcessor
from captiondb.pipeline.recipe import Recipe, as_names, as_steps, as_views
from captiondb.pipeline.steps import PixelStep
from captiondb.pipeline.tokens import Tokenizer
from captiondb.reader import LmdbReader
from captiondb.runtime.arguments import check_flag
from captiondb.runtime.messages import call_text, logger
from captiondb.runtime.native import compile_kernels
from captiondb.runtime.shared_memory import Once
from captiondb.sampling import epochs
from captiondb.sampling.epochs import HasEpoch
from captiondb.sampling.population import Population
from captiondb.store.format import PICTURE
from captiondb.training import hooks
from captiondb.training.collate import (
    TOKEN_FIELDS,
    padded_alike,
    with_valid,
)
from captiondb.training.mix import Mix, wrong_kind
from captiondb.training.ranks import Ranks
from captiondb.training.sampler import BatchSampler
from captiondb.training.samples import Feed, SampleMaker
from captiondb.training.schedule import Schedule


class CaptionDataset(HasEpoch, Dataset[Any]):
    """Samples `{"image", "image_id", "caption"}`, decoding only what each crop needs.

    Once an epoch is set, a sample depends on the reader's seed, the epoch and the record, and on
    nothing else. Until then it draws on torch's generator. The epoch is the dataset's own.

    Args:
        reader: An `LmdbReader`, a view of one, or a `Mix`.
        crop: One of captiondb's crops, or a dict of named ones. By default, the whole image.
        image_processor: One of transformers', in place of `crop`. Samples then have its fields,
            such as "pixel_values", in place of "image". It follows `flip` and `augment`.
        flip: The chance of a horizontal flip, or a dict of those by view.
        augment: Compiled steps that follow the flip, or a dict of those by view.
        caption: "random", "first" or "all".
        swap_left_right: Whether a flip swaps those words in the caption and its prompt.
        caption_transform: `(caption, rng)` to a new caption. It may draw only from `rng`.
        caption_dropout: The chance that the caption becomes "".
        include: More fields, such as "extra", and the joined columns to read.
        masks: For each joined picture whose name does not say so, whether it holds class ids.
        dropped: For each included `per_caption` column, its value for a dropped caption.
        invariant: The included columns that a flip or a change of the caption does not affect.
        image: If False, none is read. The crop still decides buckets, and joined pictures' boxes.
        transform: A function of each image tensor, or an albumentations `Compose`.
        process: `(sample, rng)` to anything. It runs after all else but the tokenizer.
        tokenizer: Hugging Face's, OpenCLIP's, or a function from text to a list of ids.
        max_length: The most tokens of a caption. By default, the tokenizer's limit.
        pad_id: The token to pad with. By default, the tokenizer's.
        padding: "max_length" or "longest". The latter is the default if there is no `max_length`
            and the tokenizer's limit is over 512.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__getitem__ is not CaptionDataset.__getitem__:
            cls.__getitem__ = _given_rows(cls.__getitem__)  # type: ignore[method-assign]

    def __init__(
        self,
        reader: LmdbReader | Mix,
        *,
        crop: Crop | Mapping[str, Crop | None] | None = None,
        image_processor: Any = None,
        flip: float | Mapping[str, float] = 0.0,
        augment: Sequence[PixelStep] | Mapping[str, Sequence[PixelStep]] | None = None,
        caption: str = "random",
        swap_left_right: bool = True,
        caption_transform: Callable[[str, np.random.Generator], str] | None = None,
        caption_dropout: float = 0.0,
        include: Iterable[str] = (),
        masks: Mapping[str, bool] | None = None,
        dropped: Mapping[str, Any] | None = None,
        invariant: Iterable[str] = (),
        image: bool = True,
        transform: Callable[[torch.Tensor], Any] | None = None,
        process: Callable[[dict[str, Any], np.random.Generator], Any] | None = None,
        tokenizer: Any = None,
        max_length: int | None = None,
        pad_id: int | None = None,
        padding: str | None = None,
    ) -> None:
        if not isinstance(reader, LmdbReader | Mix):
            raise wrong_kind("reader must be an LmdbReader or a Mix", reader)
        if isinstance(reader, Mix) and type(reader).__getitem__ is not Mix.__getitem__:
            raise TypeError("training would bypass a Mix's __getitem__: override its readers'")
        given = {"transform": transform, "process": process, "caption_transform": caption_transform}
        for name, hook in given.items():
            if hook is not None and not callable(hook):
                raise TypeError(f"{name} must be callable, not {hook!r}")
        if caption_transform is not None:
            hooks.check_uses_own_rng(caption_transform)
        if tokenizer is None and ((max_length, pad_id) != (None, None) or padding == "longest"):
            raise UsageError("max_length, pad_id and padding need a tokenizer")
        check_flag("image", image)
        if transform is not None and not image:
            raise UsageError("transform is given the image, which image=False leaves out")
        if transform is not None and image_processor is not None:
            raise UsageError(
                "transform is given the image, which image_processor replaces. Use augment, or "
                "change the processor's fields in process."
            )
        processor = None if image_processor is None else ImageProcessor(image_processor)
        if process is not None and processor is not None and not processor.joins:
            raise UsageError(
                f"{processor!r} has to make each batch itself, which would undo what process does. "
                "Call it in process, in place of image_processor."
            )
        self.reader, views = reader, as_views(crop)
        recipe = Recipe(
            views,
            flip,
            caption,
            bool(swap_left_right),
            caption_dropout,
            as_names(include),
            caption_transform,
            as_steps(augment, views),
            image,
            column_rules(masks, dropped, invariant),
            processor,
        )
        self._shared = reader.__captiondb_epoch__().follower()
        joined: tuple[str, ...] = ()
        if recipe.include or masks or dropped or recipe.columns.invariant:
            columns = included_columns(self._population().stores, recipe.include)
            joined, taken = tuple(columns), [] if tokenizer is None else list(TOKEN_FIELDS)
            if processor is not None:
                _refuse_pictures(columns)
                taken += processor.fields
            recipe = with_checked_columns(recipe, self._population(), taken)
        wrapped = None if tokenizer is None else Tokenizer(tokenizer, max_length, pad_id, padding)
        self._maker = SampleMaker(recipe, joined, transform, process, wrapped)
        self._unshuffled = Once()
        if self._runs_user_code(self._population()):
            hooks.expect_new_pipelines()
        if recipe.has_program:
            compile_program()

    def __len__(self) -> int:
        return len(self.reader)

    def __repr__(self) -> str:
        maker = self._maker
        tokens = {} if maker.tokenizer is None else maker.tokenizer.arguments()
        settings = maker.recipe.arguments() | maker.functions() | tokens
        return call_text(type(self).__name__, self.reader, **settings)

    def __getitem__(self, index: int) -> Any:
        return self._fetch([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if self._is_overridden:
            samples = [self[index] for index in indices]
        else:
            samples = self._fetch(indices) if len(indices) else []
        tokenizer = self._maker.tokenizer
        if samples and tokenizer is not None and tokenizer.to_longest:
            return padded_alike(tokenizer, samples)
        return samples

    def batch_sampler(
        self,
        batch_size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        drop_last: bool = False,
    ) -> BatchSampler:
        """Return `Loader`'s schedule, for a DataLoader's `batch_sampler`.

        Args:
            batch_size: The samples in a batch, on each rank.
            rank: Which share of the data to give. By default, that of `group`.
            world_size: The number of shares.
            group: The data-parallel process group or device mesh, as `Loader` takes it.
            drop_last: Drop a short last batch.
        """
        return BatchSampler(Schedule(self, batch_size, Ranks(rank, world_size, group), drop_last))

    @property
    def collate(self) -> Callable[[Sequence[Any]], Any]:
        """A `collate_fn` that leaves `extra` as a list, and takes columns of several shapes."""
        return self._maker.collate_fn()

    def __captiondb_feed__(self) -> Feed:
        population = self._population()
        # A subclass's own `__getitem__` takes indices of its own.
        index_count = len(self) if self._is_overridden else len(self.reader)
        return Feed(self._maker, population, index_count, self._runs_user_code(population))

    def _runs_user_code(self, population: Population) -> bool:
        return (
            self._maker.runs_user_code
            or self._is_overridden
            or type(self).__getitems__ is not CaptionDataset.__getitems__
            or population.runs_user_code
        )

    @property
    def _is_overridden(self) -> bool:
        return type(self).__getitem__ is not CaptionDataset.__getitem__

    def _population(self) -> Population:
        return self.reader.__captiondb_population__()

    def _fetch(self, indices: Sequence[int]) -> list[Any]:
        population = self._population()
        numbers, turns = epochs.rows_and_turns(population, self._shared, indices, population.count)
        if turns[0].in_stored_order:
            self._log_stored_order(population)
        return self._maker.samples(population, numbers, turns)

    def _log_stored_order(self, population: Population) -> None:
        """A random crop suggests training, which wants a shuffle."""
        is_random = not all(crop.exact for crop in self._maker.recipe.views.values())
        may_shuffle = population.shuffle is None and not population.varies
        if is_random and may_shuffle and self._unshuffled.first():
            logger.warning(
                "{}: this DataLoader reads in stored order. To train, give it or its sampler "
                "shuffle=True, or use a Loader. With no sampler, dataset.set_epoch shuffles too.",
                population.stores[0].name,
            )


def _refuse_pictures(columns: Mapping[str, Column]) -> None:
    for name, column in columns.items():
        if column.kind == PICTURE:
            raise UsageError(
                f"The joined picture {name} cannot follow an image_processor's patches or tiles. "
                "Drop it from include, or give a crop in place of image_processor."
            )


def _given_rows(override: Callable[..., Any]) -> Callable[..., Any]:
    """Have a subclass's `__getitem__` called with the row that an index stands for.

    It can then look the row up in its own lists or in the reader, and find the sample's record.
    """

    @wraps(override)
    def __getitem__(self: CaptionDataset, index: Any, *others: Any, **keywords: Any) -> Any:
        is_number = hasattr(index, "__index__") and getattr(index, "ndim", 0) == 0
        if epochs.is_serving() or not is_number:
            return override(self, index, *others, **keywords)
        (row,), (turn,) = epochs.rows_and_turns(
            self._population(), self._shared, [index], len(self)
        )
        with epochs.serving(turn), hooks.pipelines_following_torch():
            return with_valid(override(self, int(row), *others, **keywords), turn)

    return __getitem__


compile_kernels()  # Now, so that forked workers inherit the code and none of them compiles.
