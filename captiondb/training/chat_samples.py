"""Making a `ChatDataset`'s samples and batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from captiondb.errors import CaptionDBError, naming
from captiondb.images.decode import decode
from captiondb.pipeline.captions import caption_numbers
from captiondb.pipeline.chat import IGNORED, ChatRecipe, ChatText
from captiondb.pipeline.chat_processor import TRIAL, Tokens, blank
from captiondb.pipeline.plan import BatchPlan
from captiondb.pipeline.render import Batch
from captiondb.sampling.epochs import Turn
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Population
from captiondb.store import conversations
from captiondb.store.base import RecordHeader, by_store
from captiondb.training.chat_items import chats_of
from captiondb.training.collate import Collate, collate, image_fields, image_rows
from captiondb.training.pieces import Joining, Piece
from captiondb.training.samples import SampleMaker

Row = dict[str, Any]
_LABELLED = "labelled"  # a field of the plan


class _Text(NamedTuple):
    """A sample's text, with its tokens unless the processor itself has to make them."""

    sample: ChatText
    tokens: Row | None


@dataclass(frozen=True, eq=False)
class ChatMaker(SampleMaker):
    """Renders the pictures for a compiled processor, or else gives them to the processor."""

    recipe: ChatRecipe
    shown: tuple[str, ...] = ()  # the fields that the user has included

    @property
    def runs_user_code(self) -> bool:
        return not self.recipe.processor.is_compiled

    @property
    def is_ragged(self) -> bool:
        return True

    def functions(self) -> dict[str, Any]:
        return {"processor": self.recipe.processor.wrapped}

    def plan(self, population: Population, numbers: Indices, turns: list[Turn]) -> BatchPlan:
        self.recipe.processor.check_unchanged()
        plan = super().plan(population, numbers, turns)
        valid = [turn.valid is not False for turn in turns]
        # A batch with no labels would have a loss of NaN.
        fields = {
            **plan.fields,
            "valid": valid,
            _LABELLED: valid if any(valid) else [True] * len(valid),
        }
        plan = plan._replace(fields=fields)
        return plan._replace(images={}, views={}) if self.runs_user_code else plan

    def texts_for_threads(self) -> Callable[[BatchPlan], Any]:
        return self.texts

    def texts(self, plan: BatchPlan) -> list[_Text]:
        recipe, processor, texts = self.recipe, self.recipe.processor, []
        each = by_store(plan.stores, plan.headers, partial(chats_of, prompt=recipe.prompt))
        captions = caption_numbers(recipe, plan.headers, plan.keys) or []
        for number, chats in enumerate(each):
            chat = chats[captions[number] if len(chats) > 1 else 0]
            with _working_on(plan.headers[number]):
                sample, tokens = recipe.text(chat), None
                if processor.is_compiled and conversations.image_count(sample.chat.messages) == 1:
                    spliced = processor.spliced(sample.text, chat.size)
                    tokens = self._labelled(spliced, sample, plan.fields[_LABELLED][number])
            texts.append(_Text(sample, tokens))
        return texts

    def _labelled(self, tokens: Tokens | Row, sample: ChatText, is_learnt: bool) -> Row:
        """A sample that pads a batch has no labels, as another step learns from it."""
        if not self.recipe.generate:
            ids = np.asarray(tokens["input_ids"])
            labels = self.recipe.labels(sample, ids) if is_learnt else np.full_like(ids, IGNORED)
            tokens = tokens | {"labels": labels}
        return {
            name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
            for name, value in tokens.items()
        }

    def batch(self, batch: Batch, texts: list[_Text]) -> Any:
        if not all(text.tokens for text in texts):
            return self.collate_fn()(self.rows(batch, texts))
        rows = [(text.tokens or {}) | self._shown(batch.plan, n) for n, text in enumerate(texts)]
        return self._known(image_fields(batch)) | self.collate_fn()(rows)

    def rows(self, batch: Batch, texts: list[_Text]) -> list[Row]:
        plan, joinings = batch.plan, self._joinings
        if self.runs_user_code and not self._rows_join:
            made = self._processed(plan, dict(enumerate(texts)))
        else:
            made = [
                self._known(images) | text.tokens
                if text.tokens
                else self._processed(plan, {number: text})[0]
                for number, (images, text) in enumerate(zip(image_rows(batch), texts, strict=True))
            ]
        return [
            row
            | {name: Piece.of(row[name], joinings[name]) for name in row if name in joinings}
            | self._shown(plan, number)
            for number, row in enumerate(made)
        ]

    def collate_fn(self) -> Collate:
        lists = [name for name in self.recipe.processor.trial if name not in self._joinings]
        return partial(_collate, self._joinings, lists)

    def _known(self, images: Row) -> Row:
        """The whole processor keeps some of its image processor's outputs to itself."""
        return {name: images[name] for name in self.recipe.processor.trial if name in images}

    def _shown(self, plan: BatchPlan, number: int) -> Row:
        return {name: plan.fields[name][number] for name in self.shown}

    def _processed(self, plan: BatchPlan, texts: Mapping[int, _Text]) -> list[Row]:
        """The rows of one batch that the processor makes of these samples."""
        samples, pictures = [text.sample for text in texts.values()], []
        for number, sample in zip(texts, samples, strict=True):
            store, header = plan.stores[number], plan.headers[number]
            with store.decoding(header):
                picture = Image.fromarray(decode(store.image(header)))
            pictures.append([picture] * conversations.image_count(sample.chat.messages))
        with _working_on(*(plan.headers[number] for number in texts)):
            rows = self._divided(self.recipe.processor([one.text for one in samples], pictures))
            labelled = [plan.fields[_LABELLED][number] for number in texts]
            return list(map(self._labelled, rows, samples, labelled))

    def _divided(self, batch: Row) -> list[Row]:
        """Rows that join to this batch again."""
        count, trial = len(batch["input_ids"]), self.recipe.processor.trial
        rows: list[Row] = [{} for _ in range(count)]
        for name, value in batch.items():
            has_row_each = name in self._joinings and len(trial[name]) == len(TRIAL)
            for number, row in enumerate(rows):
                part = value[len(value) * number // count : len(value) * (number + 1) // count]
                row[name] = part[0] if has_row_each and len(part) == 1 else part
        return rows

    @cached_property
    def _joinings(self) -> dict[str, Joining]:
        processor, left = self.recipe.processor, self.recipe.generate
        joinings = {
            name: Joining(value.ndim, left=left and name in processor.token_names)
            for name, value in processor.trial.items()
            if isinstance(value, torch.Tensor)
        }
        joinings["input_ids"] = Joining(2, processor.tokenizer.pad_token_id, left)
        return joinings | {"labels": Joining(2, IGNORED)}

    @cached_property
    def _rows_join(self) -> bool:
        """Whether samples that the processor makes one by one join to its batch of them."""
        processor = self.recipe.processor
        with suppress(Exception):
            singles = [processor([processor.template.text(c)], [[blank(c.size)]]) for c in TRIAL]
            joined = self.collate_fn()([self._divided(single)[0] for single in singles])
            return all(np.array_equal(joined[name], one) for name, one in processor.trial.items())
        return False


def _collate(joinings: Mapping[str, Joining], lists: Sequence[str], samples: Sequence[Row]) -> Row:
    batch: Row = {}
    for name in samples[0]:
        column = [sample[name] for sample in samples]
        if name in joinings:
            batch[name] = joinings[name].join(column)
        elif name in lists:
            batch[name] = [value for part in column for value in part]
        else:
            batch |= collate([{name: value} for value in column])
    return batch


@contextmanager
def _working_on(*headers: RecordHeader) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, CaptionDBError) or len(headers) > 1:
            raise
        raise naming(error, headers[0].image_id) from error
