"""The Hugging Face Hub on loopback, as its documentation describes it.

Small files are served by the Hub itself. Large ones redirect to a signed URL on `cdn`.
"""

import hashlib
import json
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.storage.server import Act, Server

_ROUTE = re.compile(r"(?:/api)?/datasets/own/set/(revision|tree|resolve)/([^/]+)/?(.*)")
LARGE = 1000


class Hub:
    def __init__(self, server: Server, cdn: Server):
        self.server, self.cdn = server, cdn
        self.commits, self.revisions = {}, {}
        self.token = None  # If it is set, the data set is private.
        self.page_size = 3
        self.signature = 0  # Raise it, and the URLs that were given out expire.
        server.always, cdn.always = self._answer, self._check_signature

    def commit(self, files, revision="main"):
        commit = self.revisions[revision] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def asked(self, kind):
        return [request for request in self.server.requests if f"/{kind}/" in request.target]

    def _check_signature(self, request):
        return Act() if request.target.endswith(f"={self.signature}") else Act(status=403)

    def _answer(self, request):
        url = urlsplit(request.target)
        route = _ROUTE.fullmatch(url.path)
        if not route or (self.token and request.headers.get("authorization") != self.token):
            return Act(status=401)
        kind, revision, path = map(unquote, route.groups())
        commit = self.revisions.get(revision, revision)
        if commit not in self.commits:
            return Act(status=404)
        if kind == "revision":
            return self._serve(url, json.dumps({"id": "own/set", "sha": commit}).encode())
        if kind == "tree":
            return self._tree(url, self.commits[commit], path)
        if (content := self.commits[commit].get(path)) is None:
            return Act(status=404)
        if len(content) < LARGE:
            return self._serve(url, content, ETag=f'"{_oid(content)}"')
        oid = hashlib.sha256(content).hexdigest()
        signed = f"{self.cdn.put(f'/{oid}', content)}?Signature={self.signature}"
        return Act(status=302, headers={"Location": signed, "X-Linked-Etag": f'"{oid}"'})

    def _serve(self, url, content, **headers):
        self.server.put(unquote(url.path), content)
        return Act(headers=headers, validators=())

    def _tree(self, url, files, folder):
        query, prefix = parse_qs(url.query), folder and f"{folder}/"
        is_deep = query.get("recursive") == ["true"]
        items = {}
        for path, content in files.items():
            if path.startswith(prefix):
                first, slash, _ = path[len(prefix) :].partition("/")
                if slash:
                    items[first] = {"type": "directory", "path": prefix + first, "size": 0}
                if is_deep or not slash:
                    items[path] = _item(path, content)
        if not items:
            return Act(status=404)
        start = int(query.get("cursor", [0])[0])
        stop, headers = start + self.page_size, {}
        if stop < len(items):
            rest = f"recursive={str(is_deep).lower()}&cursor={stop}"
            following = f"{self.server.url}{quote(unquote(url.path))}?{rest}"
            headers["Link"] = f'<{following}>; rel="next"'
        return self._serve(url, json.dumps(list(items.values())[start:stop]).encode(), **headers)


def _oid(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def _item(path, content):
    item = {"type": "file", "path": path, "size": len(content), "oid": _oid(content)}
    if len(content) >= LARGE:
        lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
        item |= {"oid": _oid(repr(lfs).encode()), "lfs": lfs}
    return item
