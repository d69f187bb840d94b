"""The data that the rows read, built on first use under benchmarks/.corpus.

Photographs are 500x375 JPEGs of about 80 KB: random crops of the two that scikit-learn ships.
Records have an id, a label, a source and a text, about 300 bytes in all, and are the same in
every format. Each part keeps the marks of its items, taken from what was written and not by any
reader under test. A row that needs more items goes round the files again. Files are read from the
page cache, so no row measures a disk. `columns` makes the other tables, and `documents` the tokens.
"""

import csv
import functools
import io
import json
import struct
import tarfile
import tempfile
from itertools import cycle, islice
from pathlib import Path
from zlib import crc32

import numpy as np

from benchmarks import columns, documents
from benchmarks.marks import row_marks
from benchmarks.plain import collated
from benchmarks.words import words

ROOT = Path(__file__).parent / ".corpus" / "v1"
PHOTOS = 512
IMAGE_SIZE = (224, 224)
FIELDS = ("id", "label", "source", "text")
_PHOTO_BYTES = 80_000


def record_mark(record):
    return crc32(f"{record['id']}|{record['label']}|{record['source']}|{record['text']}".encode())


def sample_mark(key, label, content):
    return crc32(content, crc32(key.encode() + label))


def pixel_marks(images):
    """A grid of single pixels from each image, which shows a resize that is not antialiased."""
    return np.asarray(images)[:, 7::16, 7::16]


def files(part, n):
    """The paths that hold the first n items of a part."""
    _, per_file, _ = _PARTS[part]
    return list(islice(cycle(_paths(part)), n // per_file))


def indexed(read, paths):
    """A reader with its index built, and kept beside the corpus."""
    records = read(paths, index=ROOT / "_corpus.index")
    len(records)
    return records


def files_of_size(part, n, count=4):
    """The paths of `count` files like those of a part, but with n items among them."""
    name = f"{part}-{count}x{n // count}"
    _build(name, count, n // count, _PARTS[part][2])
    return _paths(name)


def _paths(part):
    return sorted(map(str, (ROOT / part).glob("[0-9]*")))


def per_file(part):
    return _PARTS[part][1]


def marks(part, n, kind="marks"):
    stored = np.load(ROOT / part / f"{kind}.npy")
    return stored[np.arange(n) % len(stored)]


def build(part):
    _build(part, *_PARTS[part])


def _build(part, count, size, write):
    if (ROOT / part).exists():
        return
    print(f"Building the corpus: {part}", flush=True)
    ROOT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT) as scratch:
        folder = Path(scratch, part)
        folder.mkdir()
        written = [write(folder / f"{i:04}", range(i * size, (i + 1) * size)) for i in range(count)]
        np.save(folder / "marks.npy", np.concatenate(written))
        if part == "photos":
            np.save(folder / "pixels.npy", _pillow_pixels(sorted(folder.glob("*.jpg"))))
        folder.rename(ROOT / part)  # Only a whole part ever bears its name.


@functools.cache
def _originals():
    from PIL import Image
    from sklearn.datasets import load_sample_images

    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def _write_photo(stem, ids):
    rng = np.random.default_rng(ids[0])
    original = _originals()[ids[0] % 2]
    height = rng.uniform(375, original.height)
    width = height * 4 / 3
    left, top = rng.uniform(0, original.width - width), rng.uniform(0, original.height - height)
    photo = original.resize((500, 375), box=(left, top, left + width, top + height))
    data = min(
        (_encode(photo, quality) for quality in range(88, 100)),
        key=lambda data: abs(len(data) - _PHOTO_BYTES),
    )
    stem.with_suffix(".jpg").write_bytes(data)
    return [crc32(data)]


def _encode(photo, quality):
    output = io.BytesIO()
    photo.save(output, "JPEG", quality=quality)
    return output.getvalue()


def decode_with_pillow(file):
    from PIL import Image

    with Image.open(file) as image:
        return np.array(image.convert("RGB").resize(IMAGE_SIZE, Image.Resampling.BILINEAR))


def _pillow_pixels(paths):
    return pixel_marks([decode_with_pillow(path) for path in paths])


def _records(ids):
    rng = np.random.default_rng(ids[0])
    drawn, lengths = rng.choice(words(), (len(ids), 46)), rng.integers(26, 47, len(ids))
    return [
        {"id": i, "label": i % 1000, "source": f"crawl-{i % 97}", "text": " ".join(row[:length])}
        for i, row, length in zip(ids, drawn, lengths, strict=True)
    ]


def _write_tar(stem, ids, suffix, contents):
    written = []
    with tarfile.open(stem.with_suffix(".tar"), "w", format=tarfile.USTAR_FORMAT) as archive:
        for i, content in zip(ids, contents, strict=True):
            key, label = f"{i:08}", b"%d" % (i % 1000)
            for name, data in ((f"{key}.cls", label), (f"{key}.{suffix}", content)):
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
            written.append(sample_mark(key, label, content))
    return written


def _write_photo_tar(stem, ids):
    build("photos")
    paths = files("photos", PHOTOS)
    return _write_tar(stem, ids, "jpg", (Path(paths[i % PHOTOS]).read_bytes() for i in ids))


def _write_text_tar(stem, ids):
    return _write_tar(stem, ids, "txt", (json.dumps(record).encode() for record in _records(ids)))


def _of_records(write):
    def write_part(stem, ids):
        records = _records(ids)
        write(stem, records)
        return [record_mark(record) for record in records]

    return write_part


def _dump_jsonl(stem, records):
    stem.with_suffix(".jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))


_write_jsonl = _of_records(_dump_jsonl)


def _write_scored_jsonl(stem, ids):
    records = [{"id": r["id"], "text": r["text"], "score": r["label"] / 100} for r in _records(ids)]
    _dump_jsonl(stem, records)
    return row_marks(collated(records))


@_of_records
def _write_lines(stem, records):
    stem.with_suffix(".txt").write_text("".join(record["text"] + "\n" for record in records))


@_of_records
def _write_csv(stem, records):
    with stem.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, FIELDS)
        writer.writeheader()
        writer.writerows(records)


@_of_records
def _write_parquet(stem, records):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(records), stem.with_suffix(".parquet"))


@_of_records
def _write_tfrecord(stem, records):
    with stem.with_suffix(".tfrecord").open("wb") as file:
        for record in records:
            example = _field(1, b"".join(_feature(*item) for item in record.items()))
            length = struct.pack("<Q", len(example))
            file.write(length + _masked_crc(length) + example + _masked_crc(example))


def _feature(name, value):
    """One entry of a tf.train.Features message."""
    if isinstance(value, int):
        feature = _field(3, _field(1, _varint(value)))
    else:
        feature = _field(1, _field(1, value.encode()))
    return _field(1, _field(1, name.encode()) + _field(2, feature))


def _field(number, payload):
    return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _masked_crc(data):
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


# The number of files, the items in each, and the function that writes one and gives its marks.
_PARTS = {
    "photos": (PHOTOS, 1, _write_photo),
    "photo-shards": (16, 256, _write_photo_tar),
    "large-shard": (1, 2048, _write_photo_tar),
    "text-shards": (16, 4096, _write_text_tar),
    "tfrecord": (16, 4096, _write_tfrecord),
    "jsonl": (8, 16384, _write_jsonl),
    "csv": (8, 16384, _write_csv),
    "parquet": (8, 16384, _write_parquet),
    "lines": (8, 16384, _write_lines),
    "tiny-jsonl": (5000, 10, _write_jsonl),
    "scored-jsonl": (8, 16384, _write_scored_jsonl),
    "documents": (8, 1 << 18, documents.write_text),
    "token-arrays": (8, 1024, documents.write_tokens),
    "ragged": (8, 16384, columns.write_ragged),
    "embeddings": (8, 16384, columns.write_embeddings),
    **{
        f"{layout}-{suffix}": (4, rows, functools.partial(columns.write, layout, suffix))
        for layout, rows in {
            "clicks": 65536,
            "narrow": 65536,
            "wide": 16384,
            "mixed": 65536,
        }.items()
        for suffix in ("parquet", "csv")
    },
}
