"""The questions that a record's captions answer. The page shows them, and a search reads them."""

from itertools import chain

from captiondb.store import caption_fields, conversations
from captiondb.store.base import DamagedRecord, ImageId, Record, RecordHeader, Store
from captiondb.store.conversations import Conversation
from captiondb.store.read.unpickling import Texts
from captiondb.viewer.records import without_images


def dialogues(record: Record) -> list[Conversation]:
    """Its conversations. Without those, captions that all have a `prompt` make one each."""
    if found := record.conversations:
        return found
    captions, extra = record.captions, record.extra
    if len(_prompts(record)) < len(captions):
        return []
    return [conversations.for_caption(captions, extra, n, "") for n in range(len(captions))]


def _prompts(record: Record) -> list[str]:
    fields = caption_fields.dicts(record.extra, len(record.captions))
    return [one["prompt"] for one in fields if isinstance(one.get("prompt"), str)]


def texts_of(record: Record | RecordHeader | DamagedRecord) -> list[str]:
    """Its captions and then its questions, as far as they can be read."""
    if not isinstance(record, Record):
        return [] if isinstance(record, DamagedRecord) else record.captions
    questions = _prompts(record)
    # Parsing is slow, and is needed only for a question that has no answer of its own.
    if str(record.extra.get(conversations.FIELD)).count('"role":"user"') > len(questions):
        asked = [one for one in chain(*record.conversations) if one["role"] == "user"]
        questions += map(conversations.text_of, asked)
    return record.captions + questions


def has_questions(store: Store) -> bool:
    """Captions are read much faster without the extra fields, so the first record decides."""
    if conversations.may_be_in(store):
        return True
    if caption_fields.FIELD not in store.info()["extra_fields"]:
        return False
    [first] = without_images(store, [0])
    return isinstance(first, Record) and bool(_prompts(first))


def ids_and_texts(store: Store, positions: range) -> tuple[list[ImageId | None], Texts, list[int]]:
    """As `ids_and_captions`, with the questions too."""
    records = without_images(store, positions)
    ids = [None if isinstance(one, DamagedRecord) else one.image_id for one in records]
    texts = list(map(texts_of, records))
    return ids, Texts.of(chain.from_iterable(texts)), list(map(len, texts))
