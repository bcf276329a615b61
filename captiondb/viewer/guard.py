"""Who may ask, and what a browser may do with the answer."""

import ipaddress
import re
import secrets
import socket

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\[\]:]+))(?::[0-9]*)?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-cache",  # The next viewer on this port may show another file.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """Refuses a Host that is not this machine, which is how DNS rebinding would reach the data.

    Any port passes, since a tunnel's may differ from the server's.
    """

    def __init__(self, app: ASGIApp, host: str, loopback: bool) -> None:
        self._app, self._loopback = app, loopback
        self._names = {"localhost", host.lower()}
        if not loopback:
            own = socket.gethostname().lower()
            self._names |= {own, own.partition(".")[0]}
        # By this, a page that is left open sees that the server is now another.
        self._headers = _HEADERS | {"Viewer-Run": secrets.token_hex(8)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> ASGIApp | None:
        headers = Headers(scope=scope)
        if not self._is_own(headers.get("host", "")):
            return PlainTextResponse(
                "The viewer does not answer to this host name. Open the address that it printed, "
                "or start it with --host and this name.",
                403,
            )
        if scope["method"] not in ("GET", "HEAD"):
            return PlainTextResponse("The viewer only reads.", 405, {"Allow": "GET, HEAD"})
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign and scope["path"].startswith("/api/"):
            return PlainTextResponse("Only the viewer's own page may ask for this.", 403)
        return None

    def _is_own(self, header: str) -> bool:
        if not (match := _HOST.fullmatch(header.lower())):
            return False
        name = match[1] or match[2]
        try:
            return ipaddress.ip_address(name).is_loopback or not self._loopback
        except ValueError:
            return name in self._names
