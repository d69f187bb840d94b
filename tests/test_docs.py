"""The manual is true: its Python runs, and its links lead somewhere."""

import http.server
import os
import re
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import asyncpipe as ap
from asyncpipe import image
from tests.formats.support import example_of, tar_of, tfrecord_of
from tests.image.pictures import encode, picture

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
OTHER_LANGUAGES = {"sh", "text", "json", "toml"}
FRAMEWORKS = "accelerate|jax|lightning|transformers"  # Optional, and slow to import.

# Like a notebook, this runs everything in one namespace, under a running loop.
RUNNER = """
import ast, asyncio, inspect, sys

async def main():
    code = compile(sys.stdin.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(result := eval(code, {"__name__": "__main__"})):
        await result

asyncio.run(main())
"""


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def program(page):
    """A page's Python blocks, each on the lines that it has there, so that tracebacks fit."""
    source = ""
    for token in tokens(page):
        if token.type == "fence" and token.info == "python":
            source += "\n" * (token.map[0] + 1 - source.count("\n")) + token.content
    return source


def anchors(page):
    """The names that GitHub gives to the headings."""
    parsed, names = tokens(page), []
    for index, token in enumerate(parsed):
        if token.type == "heading_open":
            text = "".join(child.content for child in parsed[index + 1].children)
            names.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    repeats = (names[:index].count(name) for index, name in enumerate(names))
    return {f"{name}-{n}" if n else name for name, n in zip(names, repeats, strict=True)}


@pytest.fixture
def folder(tmp_path):
    """The local files that the pages name."""
    photo = encode(picture(60, 80))
    example = {
        "label": (int, [3]),
        "caption": (bytes, [b"a gradient"]),
        "image": (bytes, [photo]),
        "box": (float, [0, 0, 1, 1]),
        "tokens": (int, [5, 6, 7]),
    }
    files = {
        "sales.csv": b"day,shop,price\n2024-01-31,north,12.5\n",
        "pairs.tsv": b'say "yes"\tsag "ja"\n',
        "data/a.csv": b"id,text\n1,one\n",
        "data/b.csv": b"id,text\n2,two\n",
        "photos.csv": b"url,label\nphotos/0.jpg,0\nphotos/1.jpg,1\n",
        "photos/0.jpg": photo,
        "photos/1.jpg": photo,
        "train-0.tfrecord": tfrecord_of([example_of(example)] * 2),
    }
    for shard in range(2):
        members = [(f"{shard}{n}.{k}", v) for n in "ab" for k, v in (("jpg", photo), ("cls", b"1"))]
        files[f"train-{shard:03}.tar"] = tar_of(members)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return tmp_path


@pytest.fixture
def environment(tmp_path):
    """Sends whatever is meant for another machine to a server here, and then fails the test."""
    asked = []

    class Refusal(http.server.BaseHTTPRequestHandler):  # With no methods, it answers 501.
        def log_message(self, *_):
            asked.append(self.requestline)

    with http.server.HTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        foreign = re.compile("^(AWS|AZURE|GOOGLE|DASK|XDG)_|_PROXY$", re.IGNORECASE)
        yield {name: value for name, value in os.environ.items() if not foreign.search(name)} | {
            "HOME": str(tmp_path),
            "HTTP_PROXY": url,
            "HTTPS_PROXY": url,
            "NO_PROXY": "127.0.0.1,localhost",
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        server.shutdown()
    assert not asked, "a block may build a pipeline over remote files, but not iterate it"


@pytest.fixture
def scheduler():
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, **loopback) as cluster:
        yield cluster.scheduler_address


def frameworks_of(page):
    return set(re.findall(rf"^(?:import|from) ({FRAMEWORKS})\b", program(page), re.MULTILINE))


@pytest.mark.parametrize("page", [*filter(program, PAGES)], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_python_blocks_run(page, folder, environment, request):
    source = program(page)
    for package in frameworks_of(page) | ({"torch"} if "torch" in source else set()):
        if find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    if "from distributed" in source:
        environment["DASK_SCHEDULER_ADDRESS"] = request.getfixturevalue("scheduler")
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", "-c", RUNNER, page],
        input=source,
        cwd=folder,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        timeout=100,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_by_another_label(page):
    labels = {token.info for token in tokens(page) if token.type in ("fence", "code_block")}
    assert labels <= {"python", *OTHER_LANGUAGES}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for child in (child for token in tokens(page) for child in token.children or ()):
        link = child.attrGet("href") or child.attrGet("src")
        if link and not (parts := urlsplit(link)).scheme:
            target = page.parent / unquote(parts.path) if parts.path else page
            if not target.exists() or (parts.fragment and parts.fragment not in anchors(target)):
                broken.append(link)
    assert not broken


def test_the_reference_lists_every_public_name():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text("utf-8")))
    assert {*ap.__all__, *image.__all__} <= named


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w.]+\.md)\)", (ROOT / "README.md").read_text("utf-8"))
    assert set(listed) == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.slow
def test_the_tutorial_runs_as_a_script(tmp_path, environment):
    """Unlike the other pages, it may need neither a running loop nor any file."""
    (tmp_path / "tutorial.py").write_text(program(ROOT / "docs/tutorial.md"))
    command = [sys.executable, "tutorial.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
