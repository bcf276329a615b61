"""A stand-in for the Hugging Face Hub and its CDN, as huggingface_hub's source expects them."""

import json
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote

from tests.services import Scripted, file_answer

REPOSITORY, TOKEN = "someone/photos", "hf_not-a-real-token"


def _json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


@contextmanager
def serving(revisions):
    """One private dataset, with a folder for each revision.

    Small files stay on the Hub, behind a relative redirect. Raising `signature` makes the CDN's
    addresses run out. `refusals` are the Hub's next answers about files.
    """

    def cdn_answer(request):
        path, _, query = request.path.partition("?")
        if query != f"Signature={hub.signature}" or "Authorization" in request.headers:
            return 403, {}, b""
        _, revision, name = map(unquote, path.split("/", 2))
        return file_answer(request, revisions[revision] / name)

    def hub_answer(request):
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b"Invalid username or password."
        start, _, rest = request.path.partition("?")[0].partition(f"/datasets/{REPOSITORY}")
        _, kind, quoted, name = [*rest.split("/", 3), "", "", ""][:4]
        if (root := revisions.get(unquote(quoted) or "main")) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if not (path := root / unquote(name)).exists() or (kind == "resolve" and path.is_dir()):
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if kind == "tree":
            return _json([entry_of(one, root) for one in path.iterdir()] if path.is_dir() else [])
        if kind == "paths-info":
            form = parse_qs(request.rfile.read(int(request.headers["Content-Length"])).decode())
            paths = [root / name for name in form["paths"]]
            return _json([entry_of(one, root) for one in paths if one.exists()])
        if kind != "resolve":
            return _json({"id": REPOSITORY, "sha": "0" * 40})
        if hub.refusals:
            return hub.refusals.pop()
        if start == "/api/resolve-cache":
            return file_answer(request, path)
        if path.stat().st_size < 10_000:
            return 307, {"Location": f"/api/resolve-cache{request.path}"}, b""
        target = f"{cdn.endpoint}/{quoted}/{quote(unquote(name))}?Signature={hub.signature}"
        return 302, {"Location": target}, b""

    def entry_of(path, root):
        kind = "directory" if path.is_dir() else "file"
        return {"type": kind, "path": str(path.relative_to(root)), "oid": "0" * 40} | {
            "size": path.stat().st_size
        }

    with Scripted(hub_answer) as server, Scripted(cdn_answer) as cdn:
        options = {"endpoint": server.endpoint, "token": TOKEN}
        hub = SimpleNamespace(server=server, cdn=cdn, options=options, signature=0, refusals=[])
        hub.url = f"hf://datasets/{REPOSITORY}"
        yield hub
