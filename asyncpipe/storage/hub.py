"""Data sets on the Hugging Face Hub: `hf://datasets/owner/name[@revision]/path`.

A run asks once which commit a revision stands for, and lists and reads only that commit.
"""

import asyncio
import dataclasses
import json
import os
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, StorageError
from asyncpipe.core.locations import is_web, shown
from asyncpipe.core.recent import Recent
from asyncpipe.core.threads import off_loop
from asyncpipe.storage import http
from asyncpipe.storage.config import File, Pin, checked_headers
from asyncpipe.storage.download import Download, RangeReader, gather
from asyncpipe.storage.reply import (
    Backend,
    ByteRange,
    Forbidden,
    NotFound,
    Reply,
    Route,
    Stamp,
    Unchanged,
)
from asyncpipe.storage.session import session_of

_NAME = re.compile(
    r"hf://datasets/(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/*?[]+))?(?:/(?P<path>.*))?",
    re.ASCII | re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r'<([^>]*)>[^<]*\brel="?next\b')
_LONGEST_PAGE = 256 << 20
_MOST_ROUTES = 16_384
_ACCESS = (
    "If the data set is private or gated, accept its terms on the Hub, and set HF_TOKEN or run "
    "`hf auth login`"
)


class Name(NamedTuple):
    repo: str
    revision: str
    path: str


def split(location: str) -> Name:
    """The path is taken as written, like an object's key."""
    name = _NAME.fullmatch("hf" + location[2:])
    if name is None or not {".", ".."}.isdisjoint(location.split("/")):
        raise ArgumentError(
            f"cannot read {shown(location)}: write a file on the Hub as "
            "hf://datasets/owner/name/path, or hf://datasets/owner/name@revision/path"
        )
    revision = unquote(name["revision"] or "main")
    if revision == "~parquet":  # The Hub's short name for its own conversions.
        revision = "refs/convert/parquet"
    return Name(name["repo"], revision, name["path"] or "")


class _Account(NamedTuple):
    endpoint: str
    headers: dict[str, str]


def _find_account() -> _Account:
    """By the variables and the file that `huggingface_hub` uses. This blocks."""
    endpoint = (os.getenv("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    if not is_web(endpoint):
        raise ArgumentError("HF_ENDPOINT must begin with https:// or http://")
    if os.getenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE"):
        return _Account(endpoint, {})
    token = os.getenv("HF_TOKEN") or os.getenv("HUGGING_FACE_HUB_TOKEN") or _saved_token()
    headers = {"authorization": f"Bearer {token.strip()}"} if token.strip() else {}
    return _Account(endpoint, checked_headers(headers))


def _saved_token() -> str:
    caches = os.getenv("XDG_CACHE_HOME") or "~/.cache"
    home = os.getenv("HF_HOME") or os.path.join(caches, "huggingface")
    path = os.getenv("HF_TOKEN_PATH") or os.path.join(home, "token")
    try:
        with open(os.path.expandvars(os.path.expanduser(path)), encoding="utf-8-sig") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ""


class _Hub:
    """What a run has learned."""

    def __init__(self) -> None:
        self.locks: dict[Any, asyncio.Lock] = defaultdict(asyncio.Lock)
        # A commit never changes, so all reads of a file can go where the first was sent.
        self.routes: Recent[str, Route] = Recent(_MOST_ROUTES)
        self._account: _Account | None = None

    async def account(self) -> _Account:
        self._account = self._account or await off_loop(_find_account)
        return self._account

    def close(self) -> None:
        self.routes.clear()


def _hub(context: Context) -> _Hub:
    return context.shared.run_scope.keep(_Hub, _Hub)


async def commit_of(context: Context, file: File) -> str:
    if file.pin is not None:
        return file.pin.commit
    repo, revision, _ = split(file)
    if _COMMIT.fullmatch(revision):
        return revision
    commits, key = context.shared.commits, f"hf://datasets/{repo}@{revision}"
    async with _hub(context).locks[key]:
        if key not in commits:
            # Without `expand`, the answer also names every file.
            request = f"{repo}/revision/{quote(revision, safe='')}?expand=sha"
            try:
                (answer,) = [page async for page in _pages(context, file, request)]
                commits.setdefault(key, quote(answer["sha"], safe=""))  # A worker may be first.
            except NotFound:
                message = f"the Hub has no data set {repo} with a revision {revision}. {_ACCESS}"
                raise NotFound(f"cannot read {file}: {message}") from None
            except (ValueError, LookupError, TypeError):
                raise _not_the_hub(file) from None
    return commits[key]


async def files_in(context: Context, folder: File, deep: bool) -> dict[str, Pin]:
    """By their paths in the repository. There are none in a folder that does not exist."""
    repo, _, path = split(folder)
    commit = await commit_of(context, folder)
    request = f"{repo}/tree/{commit}/{quote(path)}".rstrip("/") + "?recursive=true" * deep
    files = {}
    try:
        async for page in _pages(context, folder, request):
            for item in page:
                if item["type"] == "file":
                    files[item["path"]] = Pin(commit, (item.get("lfs") or item).get("oid", ""))
    except NotFound:
        if files:
            raise
    except (ValueError, LookupError, TypeError):
        raise _not_the_hub(folder) from None
    return files


def _not_the_hub(file: File) -> StorageError:
    return StorageError(f"cannot read {file}: the answer is not the Hub's. Check HF_ENDPOINT")


async def _pages(context: Context, file: File, request: str) -> AsyncIterator[Any]:
    account = await _hub(context).account()
    url, asked = f"{account.endpoint}/api/datasets/{request}", set()
    home = http.origin_of(url)
    while url and url not in asked:
        asked.add(url)
        storage = dataclasses.replace(file.storage, headers=None, client=None)
        if http.origin_of(url) == home:  # A mirror may name another host for the next page.
            headers = account.headers | await http.headers_of(file.storage)
            storage = dataclasses.replace(file.storage, headers=headers)
        download = Download(session_of(context), context.meter, File(url, storage))
        try:
            async with aclosing(RangeReader(download)) as reader:
                link = _NEXT_PAGE.search((await reader.open()).link)
                text = await gather(reader, _LONGEST_PAGE)
        except Forbidden as error:
            raise Forbidden(f"{error}. Check the name {split(file).repo}. {_ACCESS}") from None
        yield await off_loop(json.loads, text)
        url = urljoin(url, link[1]) if link else ""
    if url:
        raise _not_the_hub(file)


async def backend(context: Context, file: File) -> Backend:
    """One for this file alone."""
    hub, (repo, _, path) = _hub(context), split(file)
    commit, account = await commit_of(context, file), await hub.account()
    url = f"{account.endpoint}/datasets/{repo}/resolve/{commit}/{quote(path)}"
    web = await session_of(context).web(file.storage)
    return _Blob(web, url, account.headers, hub.routes.use(url, Route))


class _Blob(NamedTuple):
    web: http.Http
    url: str
    headers: dict[str, str]
    route: Route

    async def get(self, file: File, byte_range: ByteRange | None, unless: str, _: Route) -> Reply:
        """The version is the hash of the content, which listings and redirects both tell."""
        listed = file.pin.oid if file.pin else ""
        if listed and listed == unless:
            raise Unchanged
        headers = self.headers | await http.headers_of(file.storage)
        try:
            reply = await self.web.request(file, self.url, headers, byte_range, "", self.route)
        except Forbidden as error:
            raise Forbidden(f"{error}. {_ACCESS}") from None
        if etag := listed or self.route.etag:
            return reply._replace(stamp=Stamp(etag, "", reply.stamp.size))
        return reply
