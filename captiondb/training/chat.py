"""`ChatDataset`: conversations about pictures, as a vision-language model takes them."""

from collections.abc import Iterable
from typing import Any

from captiondb.errors import UsageError
from captiondb.pipeline.chat import ChatRecipe
from captiondb.pipeline.chat_processor import ChatProcessor
from captiondb.pipeline.recipe import as_names, as_views
from captiondb.reader import LmdbReader
from captiondb.runtime.arguments import check_choice, check_flag, check_int
from captiondb.runtime.messages import call_text
from captiondb.sampling.population import Population
from captiondb.store import conversations
from captiondb.training.chat_items import items_of
from captiondb.training.chat_samples import ChatMaker
from captiondb.training.dataset import CaptionDataset
from captiondb.training.mix import Mix
from captiondb.training.samples import Feed


class ChatDataset(CaptionDataset):
    """Samples that a processor makes by its chat template, with `labels` for the answers.

    There is an item for each conversation. A record that has only captions is one item, whose
    answer is a random caption. `labels` is -100 outside the answers and their end tokens, and in
    the samples that pad a batch on several ranks, unless it has no others.

    Args:
        reader: An `LmdbReader`, a view of one, or a `Mix`.
        processor: A model's, from transformers' `AutoProcessor`.
        prompt: The question for a caption that has no `prompt` field.
        max_length: The most tokens of a sample. The last turns are dropped first, and then the end
            of the first answer. A picture is never cut, and nor is a sample to generate from.
        generate: End before the last answer, pad on the left, and give no labels.
        include: More fields, of "image_id", "valid" and "extra".
    """

    _maker: ChatMaker

    def __init__(
        self,
        reader: LmdbReader | Mix,
        processor: Any,
        *,
        prompt: str = conversations.PROMPT,
        max_length: int | None = None,
        generate: bool = False,
        include: Iterable[str] = (),
    ) -> None:
        self._items: tuple[Any, Population] | None = None
        shown = as_names(include)
        for name in shown:
            check_choice("include", name, ("image_id", "valid", "extra"))
        if not isinstance(prompt, str):
            raise TypeError(f"prompt must be a str, not {prompt!r:.80}")
        check_flag("generate", generate)
        wrapped = ChatProcessor(processor, generate=generate)
        recipe = ChatRecipe(
            as_views(None),
            flip=0.0,
            caption="random",
            swap_left_right=False,
            caption_dropout=0.0,
            include=("extra",) * ("extra" in shown),
            image_processor=wrapped.images,
            processor=wrapped,
            prompt=prompt,
            max_length=None if max_length is None else check_int("max_length", max_length, 1),
            generate=generate,
        )
        super().__init__(reader)
        self._maker = ChatMaker(recipe, shown=shown)

    def __len__(self) -> int:
        return self._population().count

    def __repr__(self) -> str:
        recipe = self._maker.recipe
        return call_text(
            type(self).__name__,
            self.reader,
            recipe.processor.wrapped,
            prompt=None if recipe.prompt == conversations.PROMPT else recipe.prompt,
            max_length=recipe.max_length,
            generate=recipe.generate or None,
            include=list(self._maker.shown) or None,
        )

    def __captiondb_feed__(self) -> Feed:
        return super().__captiondb_feed__()._replace(index_count=len(self))

    def _population(self) -> Population:
        records = super()._population()
        if len(self.reader) != records.count:
            raise UsageError("ChatDataset cannot follow a reader's own __len__: use a view instead")
        identity = records.describe(), records.shuffle
        if self._items is None or self._items[0] != identity:
            self._items = identity, records.expanded(items_of)
        return self._items[1]
