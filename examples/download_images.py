"""The URLs in a CSV file, downloaded and shrunk into WebDataset shards.

    pip install ".[examples]"
    python examples/download_images.py [photos.csv folder]

The table has the columns `url` and `caption`. Kill the program at any moment and run it again: each
image is in the shards once. With no arguments it serves a few pictures to itself on loopback.
"""

import contextlib
import io
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from PIL import Image, ImageOps

import asyncpipe as ap

SIDE = 256


def is_on_the_web(row: dict) -> bool:
    """`fetch` also reads paths, which a table from elsewhere should not be able to name."""
    if not (is_url := row["url"].lower().startswith(("http://", "https://"))):
        report("it is no web address", row)
    return is_url


def to_sample(row: dict) -> dict:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(row["data"]))).convert("RGB")
    image.thumbnail((SIDE, SIDE))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=90)
    return {"jpg": jpeg.getvalue(), "txt": row["caption"], "json": {"url": row["url"]}}


def report(error: object, row: dict) -> None:
    print(f"left out {row['url']}: {error}", file=sys.stderr)


def download(table: str, folder: str) -> None:
    storage = ap.Storage(retries=2, timeout=10, max_object_size=20 << 20)
    shards = (
        ap.read_csv(table, columns=["url", "caption"])
        .filter(is_on_the_web)
        # In any order, so that one slow server holds up no other.
        .fetch(input_col="url", output_col="data", storage=storage, ordered=False, on_error=report)
        .map(to_sample, executor="thread", on_error=report)
        .write(folder, "webdataset", max_rows=10_000, max_seconds=300)
    )
    count = sum(1 for _ in ap.read_webdataset(shards)) if shards else 0
    print(f"{count} images in {len(shards)} shards")


class Pictures(BaseHTTPRequestHandler):
    """One address in ten is dead, and one in ten gives a page in place of a picture."""

    def do_GET(self) -> None:
        number, body = int(self.path[1:]), io.BytesIO(b"<html>")
        if number % 10 != 1:
            Image.new("RGB", (400, 300), (number, 99, 0)).save(body, "PNG")
        self.send_response(200 if number % 10 else 404)
        self.send_header("Content-Length", str(len(body.getvalue())))
        self.end_headers()
        self.wfile.write(body.getvalue())

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def demo_table(path: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [f"http://127.0.0.1:{server.server_port}/{n},picture {n}\n" for n in range(50)]
        path.write_text("url,caption\n" + "".join(rows))
        yield str(path)
        server.shutdown()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        download(*sys.argv[1:])
    elif len(sys.argv) == 1:
        with tempfile.TemporaryDirectory() as scratch, demo_table(Path(scratch, "a.csv")) as table:
            download(table, f"{scratch}/shards")
    else:
        sys.exit(__doc__)
