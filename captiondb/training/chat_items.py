"""A dataset's items, one for each conversation, and their lengths in tokens.

Both take a scan of the records, whose result is kept on disk. A file there is named by a digest of
all that the result depends on, so it is either right or not found.
"""

import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from captiondb.errors import naming
from captiondb.pipeline.chat import ChatRecipe
from captiondb.pipeline.chat_template import Chat
from captiondb.runtime.messages import logger, progress_bar
from captiondb.runtime.shared_memory import SharesArrays
from captiondb.sampling.order import Indices
from captiondb.sampling.overrides import OverriddenStore
from captiondb.sampling.selection import Derived, Listed, Selection, array_hash, ranges
from captiondb.sampling.wrapping import WrappingStore, unwrapped
from captiondb.store import conversations
from captiondb.store.base import RecordHeader, Store
from captiondb.store.read.cache_quota import CacheSettings

_RUN = 1024  # records
_THREADS = 2  # One applies the template, while the tokenizer's own threads work for the other.


class _ConversationStore(SharesArrays, WrappingStore):
    """A record for each conversation of the records at `members`, which are sorted positions."""

    def __init__(self, inner: Store, members: Indices, counts: Indices) -> None:
        super().__init__(inner, f"conversations of {array_hash(members)}")
        self.owners, self.numbers = np.repeat(members, counts), ranges(0 * counts, counts)
        self.count = len(self.owners)

    def inner_positions(self, positions: Indices) -> Indices:
        return self.owners[positions]

    def headers(self, positions: Sequence[int], **wanted: bool) -> list[RecordHeader]:
        """A record is read once for all its conversations."""
        owners, numbers = np.unique(self._below(positions), return_inverse=True)
        inner = self.inner.headers(owners.tolist(), **wanted)
        return self._wrapped(positions, [inner[number] for number in numbers])


def items_of(selection: Selection) -> Derived | None:
    """A row for each conversation of each record. None if no record has more than one."""
    store = selection.store
    if not conversations.may_be_in(store):
        return None

    def count(headers: list[RecordHeader]) -> list[int]:
        pairs = zip(headers, store.extras(headers), strict=True)
        return [len(conversations.of(header.captions, extra)) or 1 for header, extra in pairs]

    members, numbers = np.unique(selection.positions(), return_inverse=True)
    counts = _scanned("Counting conversations", "", count, store, members)
    if not (counts > 1).any():
        return None
    positions = ranges((np.cumsum(counts) - counts)[numbers], counts[numbers])
    rows = np.repeat(np.arange(selection.count), counts[numbers])
    return Derived(Listed(_ConversationStore(store, members, counts), positions), rows)


def chats_of(store: Store, headers: Sequence[RecordHeader], prompt: str) -> list[list[Chat]]:
    """For each item its conversation, or without one a conversation for each of its captions."""
    owners = [header.position for header in headers]
    numbers = [0] * len(headers)
    if isinstance(store, _ConversationStore):
        owners, numbers = store.owners[owners].tolist(), store.numbers[owners].tolist()
    records = dict(zip(owners, headers, strict=True))  # Each is read and parsed only once.
    extras = dict(zip(records, store.extras(list(records.values())), strict=True))
    found = {at: conversations.of(header.captions, extras[at]) for at, header in records.items()}
    chats = []
    for header, owner, number in zip(headers, owners, numbers, strict=True):
        size, extra = (header.format.height, header.format.width), extras[owner]
        if found[owner]:
            messages = conversations.for_template(found[owner][number])
            chats.append([Chat(messages, size, conversations.tools_of(extra, number))])
        else:
            asked = partial(conversations.for_caption, header.captions, extra, prompt=prompt)
            chats.append([Chat(asked(n), size) for n in range(len(header.captions)) or [-1]])
    return chats


def lengths_of(recipe: ChatRecipe, store: Store, positions: Indices) -> Indices:
    """The most tokens that each of these items has in any epoch."""
    rendering = threading.Lock()  # Without it, the threads reach the tokenizer at the same time.

    def measure(headers: list[RecordHeader]) -> list[int]:
        each = chats_of(store, headers, recipe.prompt)
        try:
            with rendering:
                wholes = list(map(recipe.whole, chain.from_iterable(each)))
            lengths = iter(recipe.lengths(wholes))
        except Exception as error:
            if len(headers) == 1:
                raise naming(error, headers[0].image_id) from error
            return [measure([header])[0] for header in headers]  # to find out which
        return [max(next(lengths) for _ in chats) for chats in each]

    settings = f"{recipe.processor.digest()} {recipe.describe()}"
    return _scanned("Counting tokens", settings, measure, store, positions)


def _scanned(
    label: str,
    settings: str,
    function: Callable[[list[RecordHeader]], Sequence[int]],
    store: Store,
    positions: Indices,
) -> Indices:
    """The function's number for each record, from the cache if it is there."""
    key = repr([label, settings, store.fingerprint, array_hash(positions)]).encode()
    path = CacheSettings().path() / "counts" / xxh3_128_hexdigest(key)
    # No fingerprint covers what a reader's subclass does.
    is_stored = not isinstance(unwrapped(store, positions[:0])[0], OverriddenStore)
    with suppress(OSError):
        kept = path.read_bytes() if is_stored else b""
        if kept[:16] == xxh3_128_digest(key + kept[16:]):
            return np.frombuffer(kept[16:], "<u4").astype(np.int64)

    def read(run: list[int]) -> Sequence[int]:
        return function(store.headers(run, images=False, extras=True))

    runs = store.scan(read, positions, size=_RUN, threads=_THREADS * is_stored)
    numbers = np.fromiter(progress_bar(label, len(positions), chain.from_iterable(runs)), "<u4")
    if is_stored:
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}")  # Other ranks may be writing it too.
        try:
            path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            unfinished.write_bytes(xxh3_128_digest(key + numbers.tobytes()) + numbers.tobytes())
            unfinished.replace(path)
        except OSError as error:
            logger.info("{} is not kept for the next run: {}", label, error)
            with suppress(OSError):
                unfinished.unlink()
    return numbers.astype(np.int64)
