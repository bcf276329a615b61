"""From bytes to text. What is not Unicode is judged by charset-normalizer."""

import json
import re

from captiondb.runtime.messages import logger

UNDECODED = re.compile("[\udc80-\udcff]+")  # what `surrogateescape` makes of bytes
# Short French or Finnish scores up to 0.75. Polish, Cyrillic and Chinese score 0.8 or more.
_MOST_CHAOS = 0.78
# Among paths and URLs, a few Russian words would count for nothing, and pass as Western text.
_IN_QUESTION = re.compile(rb".{0,8}(?:[\x80-\xff].{0,8})+")
_JUDGED = 1 << 20  # characters
_FEWEST = 16  # bytes. With no spaces to dilute it, a text such as "£5" would be all chaos.


class Decoder:
    """Decodes the text of one source. Valid Unicode is never declined, and a guess is said once."""

    def __init__(self, encoding: str | None) -> None:
        self._told, self._warned = encoding, False

    def encoding(self, head: bytes) -> str:
        """What a byte order mark declares, or else --encoding, or else UTF-8."""
        declared = json.detect_encoding(head[:4])
        if declared in ("utf-8-sig", "utf-16", "utf-32"):
            return declared
        # With no mark, UTF-16 goes by its zeros. It may also be valid UTF-8.
        return self._told or (declared if 10 * head.count(0) > len(head) else "utf-8")

    def guess(self, text: str, name: object) -> str:
        """The encoding of its undecoded bytes. Raises `UnicodeError` if it is no Western text."""
        from charset_normalizer import from_bytes

        if self._told:
            raise UnicodeError(f"it is not {self._told} text")
        sample = b"\n".join(_IN_QUESTION.findall(_bytes(text[:_JUDGED]))) or _bytes(text)
        best = from_bytes(
            sample.ljust(_FEWEST), cp_isolation=["cp1252"], threshold=_MOST_CHAOS
        ).best()
        if best is None:
            raise UnicodeError("it is not UTF-8, UTF-16 or Windows-1252 text")
        if not self._warned:
            self._warned = True
            logger.bind(kind="encoding").warning(  # Of Ray's workers, only the first is heard.
                "{} is not UTF-8, so it is read as Windows-1252: {!r}. If that looks wrong, give "
                "its --encoding, such as cp1250 for Central European text.",
                name,
                str(best)[:80].rstrip().replace("\n", " ... "),
            )
        return best.encoding

    def decode(self, data: bytes, name: object) -> str:
        text = data.decode(self.encoding(data), "surrogateescape")
        return completed(text, self.guess(text, name)) if UNDECODED.search(text) else text


def completed(text: str, encoding: str) -> str:
    """Decodes the undecoded bytes alone, since an edited or joined file may hold UTF-8 too."""
    return UNDECODED.sub(lambda run: _bytes(run[0]).decode(encoding), text)


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
