"""How many captions a Hugging Face tokenizer would cut."""

from collections import Counter
from pathlib import Path
from typing import Any

from captiondb.audit.distribution import distribution
from captiondb.augment.tokens import Tokenizer
from captiondb.errors import CaptionDBError, UsageError
from captiondb.runtime.arguments import check_int
from captiondb.runtime.extras import require


class Truncation:
    """Lengths include the special tokens, as in training."""

    def __init__(self, name: str, max_length: int | None) -> None:
        if max_length is not None:
            check_int("max_length", max_length, 1)
        self._name, self._tokenizer = name, _load(name)
        self._lengths: Counter[int] = Counter()
        try:  # The width of training's rows.
            self._limit = Tokenizer(self._tokenizer, max_length, 0)([])[0].shape[1]
        except ValueError:
            raise UsageError(f"{name} has no length of its own. Give --max-length.") from None

    def add(self, captions: list[str]) -> None:
        if captions:
            # Tokenizers refuse half a surrogate pair, which JSON sources can hold.
            texts = [caption.encode(errors="replace").decode() for caption in captions]
            rows = self._tokenizer(texts, truncation=False, verbose=False)["input_ids"]
            self._lengths.update(map(len, rows))

    def summary(self) -> dict[str, Any]:
        cut = sum(count for length, count in self._lengths.items() if length > self._limit)
        return {
            "tokenizer": self._name,
            "max_length": self._limit,
            "cut": cut,
            "cut_share": cut / max(self._lengths.total(), 1),
            "lengths": distribution(self._lengths),
        }


def _load(name: str) -> Any:
    transformers = require("transformers", "tokenizer")
    cure = "Give a Hugging Face model's name, or a folder that save_pretrained wrote."
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise CaptionDBError(f"The tokenizer {name} is not a folder. {cure}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub's, the network's and each file format's share no class.
        cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        raise CaptionDBError(f"The tokenizer {name} cannot be loaded: {cause}. {cure}") from None
    # From a model's configuration alone, transformers makes one that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise CaptionDBError(f"The tokenizer {name} has no vocabulary. {cure}")
    return tokenizer
