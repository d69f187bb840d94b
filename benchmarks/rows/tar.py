"""WebDataset shards to samples of bytes, with nothing decoded. Any order of samples is right.

Over HTTP, WebDataset reads one shard at a time in each DataLoader worker, so its speed depends on
the number of workers, and several numbers are tried. Each worker gets the same number of shards.
"""

from functools import partial
from itertools import chain
from urllib.request import urlopen

import asyncpipe as ap
from benchmarks import corpus, nginx
from benchmarks.harness import CORES, Row, in_any_order
from benchmarks.targets import of_limit, times_best

BATCH = 64
_WEBDATASET = "webdataset torch"
_BLOCK = 512


def sample_marks(field, sample):
    return [corpus.sample_mark(sample["__key__"], sample["cls"], sample[field])]


def batch_marks(batch):
    return list(map(corpus.sample_mark, batch["__key__"], batch["cls"], batch["jpg"]))


def webdataset(shards):
    import webdataset as wds

    return wds.WebDataset(shards, shardshuffle=False, empty_check=False)


def bare_samples(stream):
    """Trusts every header: no checksums, long names or errors."""
    sample = {}
    while (header := stream.read(_BLOCK))[0]:
        key, _, field = header[:100].rstrip(b"\0").decode().partition(".")
        size = int(header[124:135], 8)
        if key != sample.get("__key__"):
            if sample:
                yield sample
            sample = {"__key__": key}
        sample[field] = stream.read(size)
        stream.read(-size % _BLOCK)
    yield sample


def bare_shards(paths):
    for path in paths:
        with open(path, "rb", buffering=1 << 18) as file:
            yield from bare_samples(file)


remote = Row(
    "tarhttp",
    "JPEG shards behind 20 ms, 50 MB/s a connection, batch(64)",
    size=32 * corpus.per_file("photo-shards"),
    step=corpus.per_file("photo-shards"),
    data=["photo-shards"],
    http=True,
    marks=batch_marks,
    expected=partial(corpus.marks, "photo-shards"),
    agree=in_any_order,
    targets=[times_best(2)],
)


def shard_urls(n, part="photo-shards"):
    return [nginx.url(path, capped=True) for path in corpus.files(part, n)]


@remote.ours
def remote_pipeline(n):
    return ap.list_files(shard_urls(n)).interleave(ap.read_webdataset, cycle_length=8).batch(BATCH)


@remote.peer("WebDataset, 2 workers", needs=_WEBDATASET, share=2 / 32)
def remote_usual(n, workers=2, **options):
    from torch.utils.data import DataLoader

    return DataLoader(webdataset(shard_urls(n)), BATCH, num_workers=workers, **options)


for count in (8, 16, 32):
    name = f"WebDataset, {count} persistent workers"
    tuned = partial(remote_usual, workers=count, persistent_workers=True, prefetch_factor=4)
    remote.peer(name, needs=_WEBDATASET, share=count / 32)(tuned)


large = Row(
    "large",
    "one 170 MB shard behind 20 ms, 50 MB/s a connection",
    size=corpus.per_file("large-shard"),
    step=corpus.per_file("photo-shards"),
    data=["photo-shards", "large-shard"],
    http=True,
    marks=partial(sample_marks, "jpg"),
    expected=partial(corpus.marks, "large-shard"),
    targets=[times_best(4)],
)


def one_url(n):
    """The large shard begins with the samples of the first small one."""
    (url,) = shard_urls(n, "large-shard" if n == large.size else "photo-shards")
    return url


@large.ours
def large_pipeline(n):
    return ap.read_webdataset(one_url(n))


@large.peer("one stream", share=1 / 8)
def one_stream(n):
    def one_pass():
        with urlopen(url) as response:
            yield from bare_samples(response)

    url = one_url(n)
    return one_pass


text = Row(
    "tartext",
    "small WebDataset samples from local shards",
    size=32 * corpus.per_file("text-shards"),
    step=corpus.per_file("text-shards"),
    data=["text-shards"],
    marks=partial(sample_marks, "txt"),
    expected=partial(corpus.marks, "text-shards"),
    agree=in_any_order,
    targets=[times_best(10), of_limit()],
)
text_shards = partial(corpus.files, "text-shards")


@text.ours
def text_pipeline(n):
    return ap.read_webdataset(text_shards(n))


@text.peer("WebDataset", needs=_WEBDATASET, share=2 / 32)
def text_usual(n):
    return webdataset(text_shards(n))


@text.peer("WebDataset, a persistent worker a core", needs=_WEBDATASET, share=2 * CORES / 32)
def text_tuned(n):
    from torch.utils.data import DataLoader

    options = {"num_workers": CORES, "persistent_workers": True, "collate_fn": list}
    lists = DataLoader(text_usual(n), 512, **options)
    return lambda: chain.from_iterable(lists)


@text.limit("a bare loop over the headers")
def header_loop(n):
    return partial(bare_shards, text_shards(n))
