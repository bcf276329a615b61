"""URLs as text: telling them from paths, joining them, and showing them without their secrets."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from captiondb.errors import UsageError
from captiondb.runtime.environment import require

_URL = re.compile(r"(?:[a-z][a-z0-9+.-]*::)*([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_COLLAPSED = re.compile(r"(s3a?|gs|gcs|az|abfss?|hf|https?):/(?!/)")
_NEXT_LINK = re.compile(r"::(?=[a-z][a-z0-9+.-]*(?:://|::))", re.IGNORECASE)  # of a chain
# These stores write `container@account`, which is no login.
_AFTER_STORE = "|".join(
    rf"(?<=\b{name}://)" for name in ("abfs", "abfss", "az", "wasb", "wasbs", "oci")
)
_LOGIN_START = rf"(?<=://)(?!(?:{_AFTER_STORE})[\w$-]{{1,63}}@(?![^/?\s]*@))"
# A password may hold a slash. What follows a host's colon is otherwise a port.
_LOGIN = re.compile(_LOGIN_START + r"(?:[^/?:@\[]*:(?!:|\d*(?:[/?]|$))[^@]*@(?:[^?]*@)?|[^/?]*@)")
# In free text, a URL ends at a space.
_LOGIN_IN_TEXT = re.compile(_LOGIN_START + r"(?:[^/\s:@\[]*:(?!:|\d*(?:[/?\s]|$))\S*|[^/\s]*)@")
_QUERY_IN_TEXT = re.compile(r"(://[^?\s]*)\?[^\s'\"]*")
# Here a question mark is part of a file's name, unless a signature follows it.
_WITHOUT_QUERIES = ("s3", "s3a", "gs", "gcs", "memory", "file")
_SIGNED = re.compile(r"(?:^|&)[\w-]*(?:sig|signature|token|secret|password|credential)=", re.I)
_SECRET_NAME = re.compile(r"secret|token|key|pass|credential|auth|cookie|connection_string", re.I)
_HOST_AND_REST = re.compile(r"([^/]*//[^/?#]*)([^#]*)")
_STRAY_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID", "HF_TOKEN")


def protocol_of(name: str) -> str | None:
    """None for a path."""
    match = _URL.match(name)
    return match and match[1].lower()


def is_web(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def is_hub(url: str) -> bool:
    return url.startswith("hf://") and "::" not in url


def is_chain(url: str) -> bool:
    """Whether fsspec reads it through another, as in `zip://a.csv::https://host/a.zip`."""
    return "::" in url and not is_web(url)


def is_remote(name: "str | os.PathLike[str]") -> bool:
    return protocol_of(os.fsdecode(name)) not in (None, "file")


def local_path(name: "str | os.PathLike[str]") -> str:
    """A path, or a `file://` URL as one."""
    text = os.fsdecode(name)
    if collapsed := _COLLAPSED.match(text):
        url = shown(text.replace(":/", "://", 1))
        raise UsageError(
            f"{url} was given with one slash after '{collapsed[1]}:', as pathlib leaves it. Give "
            "the URL as a str, with two."
        )
    if not text.lower().startswith("file://"):
        return text
    path = text[len("file://") :].removeprefix("localhost")
    # fsspec takes such a URL as it stands, and `Path.as_uri` escapes it.
    return path if os.path.lexists(path) else unquote(path)


def shown(name: "str | os.PathLike[str]") -> str:
    """A URL may hold a password before its host, and a signature after its path."""
    text = os.fsdecode(name)
    return "::".join(link.public for link in _links(text)) if protocol_of(text) else text


def origin(url: str) -> str:
    """The protocol and the host or bucket that a request goes to, without a login."""
    *_, last = _links(url)
    return "/".join(last.public.split("/")[:3])


def login_of(url: str) -> str:
    return next((link.login for link in _links(url) if link.login), "")


class _Link(NamedTuple):
    """One URL of a chain, with its secrets apart."""

    public: str
    login: str
    query: str


def _links(url: str) -> Iterator[_Link]:
    """One, unless the URL is a chain such as `zip://a.csv::https://host/a.zip`."""
    for link in [url] if is_web(url) else _NEXT_LINK.split(url):
        login = match[0][:-1] if (match := _LOGIN.search(link)) else ""
        whole = _LOGIN.sub("", link, count=1)
        public, _, query = whole.partition("?")
        if protocol_of(link) in _WITHOUT_QUERIES and not _SIGNED.search(query):
            public, query = whole, ""
        yield _Link(public, login, query)


def _secrets_in(url: str) -> Iterator[str]:
    for _, login, query in _links(url):
        values = (pair.partition("=")[2] for pair in query.split("&"))
        for secret in (*login.split(":"), query, *values):
            yield from (secret, unquote(secret))


def redacted(text: str, options: Mapping[str, Any], url: str = "") -> str:
    """A library's message about `url`, without the secrets that it may repeat."""
    known = [*_secrets(options, False), *_secrets_in(url)]
    known += (os.environ.get(name, "") for name in _SECRET_VARIABLES)
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, "...") if len(secret) > 3 else text
    return _QUERY_IN_TEXT.sub(r"\1", _LOGIN_IN_TEXT.sub("", text))


def names_a_secret(name: str) -> bool:
    """Whether an option or a header of this name holds one."""
    return bool(_SECRET_NAME.search(name))


def _secrets(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, is_secret or names_a_secret(str(name)))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, is_secret)
    elif is_secret and isinstance(value, str):
        yield value


def split(url: str) -> tuple[str, str]:
    """The URL up to the end of its path, and what follows: a query, or the rest of a chain."""
    start = url.index("://")
    end = url.find("?" if is_web(url) else "::", start)
    return (url, "") if end < 0 else (url[:end], url[end:])


def to_send(url: str) -> Any:
    """A web address as aiohttp takes it. A signature covers its escapes, so they stay as they are.

    Only what no URL may hold is escaped, such as a space or an accent.
    """
    _, host, rest, _ = _HOST_AND_REST.split(url, maxsplit=1)
    rest = quote(_STRAY_PERCENT.sub("%25", rest), "%/?:@!$&'()*+,;=[]", errors="surrogateescape")
    parse = require("yarl", "remote").URL
    return parse(f"{host}/").join(parse(f".{rest}", encoded=True))


def joined(url: str, name: str) -> str:
    base, rest = split(url)
    name = quote(name) if is_web(url) else name
    return (base if base.endswith("/") else base + "/") + name + rest
