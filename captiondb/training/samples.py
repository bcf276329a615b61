"""Making a dataset's samples: its recipe, and then the user's own functions and tokenizer."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from captiondb.errors import naming
from captiondb.pipeline.plan import BatchPlan, plan_batch
from captiondb.pipeline.recipe import Recipe
from captiondb.pipeline.render import Batch, Renderer
from captiondb.pipeline.tokens import Tokenizer
from captiondb.runtime.messages import logger
from captiondb.runtime.shared_memory import Once
from captiondb.sampling import epochs, order
from captiondb.sampling.epochs import Turn
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Population
from captiondb.training import hooks, worker_memory
from captiondb.training.collate import (
    Collate,
    as_batch,
    batch_tokens,
    collate,
    collate_padded,
    marked,
    rows,
    token_columns,
    with_valid,
)

_RENDERER, _SHARING_RENDERER = Renderer(), Renderer(worker_memory.allocate)


@dataclass(frozen=True, eq=False)
class SampleMaker:
    """All the settings of a `CaptionDataset`, and the steps that apply them to rows.

    Another kind of dataset overrides the methods for its text, its batches and its rows.
    """

    recipe: Recipe
    joined: tuple[str, ...] = ()  # the names of the included columns
    transform: Callable[[torch.Tensor], Any] | None = None
    process: Callable[[dict[str, Any], np.random.Generator], Any] | None = None
    tokenizer: Tokenizer | None = None
    _uncaptioned: Once = field(default_factory=Once)

    @property
    def has_hooks(self) -> bool:
        return self.transform is not None or self.process is not None

    @property
    def runs_user_code(self) -> bool:
        processor = self.recipe.image_processor
        return self.has_hooks or not (processor is None or processor.is_compiled)

    @property
    def is_ragged(self) -> bool:
        """Whether the default collate has to hand the samples to `collate_fn`."""
        return self.recipe.caption == "all" or bool(self.joined or self.recipe.image_processor)

    @property
    def pads_to_longest(self) -> bool:
        return self.tokenizer is not None and self.tokenizer.to_longest

    def functions(self) -> dict[str, Any]:
        """The user's, by the names of their arguments."""
        return {
            "caption_transform": self.recipe.caption_transform,
            "image_processor": self.recipe.image_processor,
            "transform": self.transform,
            "process": self.process,
            "tokenizer": None if self.tokenizer is None else self.tokenizer.wrapped,
        }

    def collate_fn(self) -> Collate:
        if self.tokenizer is not None and self.pads_to_longest:
            return partial(collate_padded, self.tokenizer, self._collate_unpadded())
        return self._collate_unpadded()

    def _collate_unpadded(self) -> Collate:
        return partial(collate, joined=self.joined, processor=self.recipe.image_processor)

    def texts(self, plan: BatchPlan) -> Any:
        """The fields that are made from the plan's text."""
        return batch_tokens(plan, self.tokenizer)

    def texts_for_threads(self) -> Callable[[BatchPlan], Any] | None:
        """`texts` in a form that may run beside the user's loop, if there is one."""
        tokenizer = None if self.tokenizer is None else self.tokenizer.for_threads()
        return None if tokenizer is None else partial(batch_tokens, tokenizer=tokenizer)

    def batch(self, batch: Batch, texts: Any) -> Any:
        """What `collate_fn` would make of `rows`."""
        return as_batch(batch, texts)

    def rows(self, batch: Batch, texts: Any) -> list[dict[str, Any]]:
        return rows(batch, texts)

    def plan(self, population: Population, numbers: Indices, turns: list[Turn]) -> BatchPlan:
        """Plan the rows of these numbers. Any thread may call it."""
        known = [turn.epoch for turn in turns if turn.epoch is not None]
        randomness = known or hooks.fresh_keys(len(turns))
        if len(set(known)) == 1:
            randomness = known[:1]
        valid = None if turns[0].valid is None else [bool(turn.valid) for turn in turns]
        draws = epochs.draws_of(population, numbers, turns)
        plan = plan_batch(self.recipe, population, draws, randomness, valid)
        for store, header in zip(plan.stores, plan.headers, strict=True):
            if not header.captions and self._uncaptioned.first():
                logger.info(
                    "{}: image_id {!r} has no caption, so it and any like it get an empty one.",
                    store.name,
                    header.image_id,
                )
        return plan

    def samples(self, population: Population, numbers: Indices, turns: list[Turn]) -> list[Any]:
        """The finished samples of these rows."""
        plan = self.plan(population, numbers, turns)
        is_batch = len(numbers) > 1 and not self.runs_user_code and worker_memory.is_usable()
        batch = Batch(plan, _SHARING_RENDERER if is_batch else _RENDERER).render_all()
        made = self.rows(batch, self.texts(plan) if self.process is None else {})
        if self.has_hooks:
            has_epoch = turns[0].epoch is not None
            with hooks.globals_restored() if has_epoch else hooks.pipelines_following_torch():
                made = self._hooked(made, plan, turns)
        if not self.is_ragged:
            return made
        # A dataset pads the samples that it gives together, so they need not carry its tokenizer.
        collate_fn = self._collate_unpadded() if self.pads_to_longest else self.collate_fn()
        return [marked(sample, collate_fn) for sample in made]

    def _hooked(self, made: list[dict[str, Any]], plan: BatchPlan, turns: list[Turn]) -> list[Any]:
        seed = hooks.seed_globals if turns[0].epoch is not None else lambda key: None
        results = []
        for sample, header, key, turn in zip(
            made, plan.headers, plan.keys.tolist(), turns, strict=True
        ):
            try:
                if self.transform is not None:
                    for number, name in enumerate(self.recipe.views):
                        seed(order.key("transform", key, number))
                        sample[name] = hooks.transformed(self.transform, sample[name])
                if self.process is not None:
                    seed(order.key("process", key))
                    result = self.process(sample, np.random.default_rng(key))
                    sample = self._with_tokens(with_valid(result, turn))
            except Exception as error:
                raise naming(error, header.image_id) from error
            results.append(sample)
        return results

    def _with_tokens(self, result: Any) -> Any:
        if self.tokenizer is not None:
            if not (isinstance(result, MutableMapping) and "caption" in result):
                raise TypeError("with a tokenizer, process must return a dict that has a 'caption'")
            for name, column in token_columns(self.tokenizer, [result["caption"]]).items():
                result[name] = torch.as_tensor(column[0])
        return result


class Feed(NamedTuple):
    """What a loader needs of a dataset, as that now stands."""

    maker: SampleMaker
    population: Population
    index_count: int  # the indices that an epoch shuffles
    runs_user_code: bool  # If so, threads are no use: it holds the GIL and uses global generators.
