"""Files of the Hugging Face Hub as web addresses, since its file system reads 5 MiB at a time.

The Hub limits how often it may be asked for a file, and sends large ones on to a CDN that has no
such limit. So a file is asked for once, and its ranges come from wherever that led.
"""

import asyncio
from typing import Any
from urllib.parse import quote

from captiondb.fs.clients import Address
from captiondb.fs.retries import BadStatus
from captiondb.runtime.extras import require

WebRequest = tuple[Any, dict[str, str]]  # a URL, and the headers to send there

_MOST_REDIRECTS = 5


class HubFiles:
    """Where the files of one `HfFileSystem` are served. The token goes to the Hub alone."""

    def __init__(self, system: Any) -> None:
        self._system = system
        self._found: dict[Any, asyncio.Future[WebRequest]] = {}

    def request_for(self, file: Address) -> WebRequest:
        """At the Hub itself, in the URL's revision. It raises if the repository cannot be seen."""
        hub, system = require("huggingface_hub", "hub"), self._system
        path = system.resolve_path(file.url)
        if file.url.startswith("hf://buckets/"):
            url = f"{system.endpoint}/buckets/{path.bucket_id}/resolve/{quote(path.path)}"
        else:
            place = {"repo_type": path.repo_type, "revision": path.revision}
            url = hub.hf_hub_url(path.repo_id, path.path_in_repo, endpoint=system.endpoint, **place)
        headers = require("huggingface_hub.utils", "hub").build_hf_headers(token=system.token)
        return require("yarl", "remote").URL(url, encoded=True), headers

    async def redirected(self, session: Any, request: WebRequest) -> WebRequest:
        """Requests that come together share one question to the Hub."""
        if request[0] not in self._found:
            self._found[request[0]] = asyncio.ensure_future(_follow(session, *request))
        return await asyncio.shield(self._found[request[0]])

    def forget(self, request: WebRequest) -> None:
        """The CDN's address has run out, or the file may have a new version."""
        self._found.pop(request[0], None)


async def _follow(session: Any, url: Any, headers: dict[str, str]) -> WebRequest:
    """Without a range, as the CDN's address would be signed for that range alone."""
    for _ in range(_MOST_REDIRECTS):
        asked = headers | {"Accept-Encoding": "identity"}
        async with session.head(url, headers=asked, allow_redirects=False) as response:
            if response.status == 404:
                raise FileNotFoundError
            if response.status == 200:
                return url, headers
            if not (300 <= response.status < 400 and "Location" in response.headers):
                raise BadStatus(response)
            target = url.join(type(url)(response.headers["Location"], encoded=True))
        if target.origin() != url.origin():
            return target, {}
        url = target
    raise BadStatus(response)
