"""The fingerprint that a cache of format version 1 was stored under.

It hashed a tree in which some stages were several nodes, and knew two modules by other names.
"""

from types import FunctionType
from typing import Any

from asyncpipe.cache.fingerprint import Scheme, fingerprint
from asyncpipe.core.node import Node
from asyncpipe.cuda.delivery import Delivery
from asyncpipe.cuda.leaves import as_tensors
from asyncpipe.elements.collating import collate
from asyncpipe.sources.arrays import FromArrays
from asyncpipe.sources.files import ListFiles
from asyncpipe.sources.iterable import FromIterable
from asyncpipe.sources.records import ReadFiles
from asyncpipe.stages.batch import Batch
from asyncpipe.stages.flat_map import FlatMap
from asyncpipe.stages.interleave import Interleave
from asyncpipe.stages.take_while import TakeWhile
from asyncpipe.stages.to_device import ToDevice, ToTensors

_MODULES = {
    "asyncpipe.elements.columns": "asyncpipe.stages.columns",
    "asyncpipe.elements.padding": "asyncpipe.stages.collating",
}
# A function such as `read_lines` was hashed with its defaults, so later keywords are left out.
_READING = "storage on_error max_record_size"
_KEYWORDS = {
    "decode": "max_pixels",
    "mix": "seed stop",
    "read_csv": f"{_READING} encoding types columns names delimiter quoted skip_lines decimal "
    "day_first",
    "read_jsonl": f"{_READING} encoding",
    "read_lines": f"{_READING} encoding",
    "read_parquet": "storage on_error columns batch_size shard",
    "read_tfrecord": f"{_READING} features",
    "read_webdataset": _READING,
}


class _Part(Node):
    """A node that only version 1 had. Its class's name went into the hash."""

    def __init__(self, kind: str, source: Node, *content: Any, **settings: Any) -> None:
        self.kind = kind
        super().__init__(source, **settings)
        self.content = content


def _part(name: str, kind: str, source: Node, *content: Any, **settings: Any) -> Node:
    part: Node = type(name, (_Part,), {})(kind, source, *content, **settings)
    return part


def hash_of(source: Node, key: Any, versions: dict[Node, list[str]]) -> str:
    listed = [each for node, each in versions.items() if isinstance(node, ListFiles)]
    return fingerprint(source, key, listed, keyed=True, scheme=_Version1())


class _Version1(Scheme):
    as_text = Scheme.as_text | {bytes}
    counts_environment = counts_files = counts_libraries = False

    def parts_of(self, node: Node) -> list[Any]:
        return [*super().parts_of(node)[:2], *_content_and_inputs(node)]

    def module_of(self, kind: type) -> str:
        return _MODULES.get(kind.__module__, kind.__module__)

    def keywords_of(self, fn: FunctionType) -> dict[str, Any] | None:
        if fn.__qualname__ not in _KEYWORDS or not fn.__kwdefaults__:
            return fn.__kwdefaults__
        known = _KEYWORDS[fn.__qualname__].split()
        return {name: value for name, value in fn.__kwdefaults__.items() if name in known}


def _content_and_inputs(node: Node) -> tuple[Any, Any]:
    content, inputs = node.content, node.inputs
    if isinstance(node, Batch):
        content, inputs = (node.collate or collate,), (_groups(node),)
    elif isinstance(node, TakeWhile):
        content, inputs = (), (_part("Keyed", "key", node.source, *content),)
    elif isinstance(node, Interleave):
        inputs = (_part("_MakeLanes", "map", node.source),)
    elif isinstance(node, ReadFiles):
        numbered = _part("_Numbered", "enumerate", node.source, start=0)
        inputs = (_part("_MakeLanes", "map", numbered),)
    elif isinstance(node, FlatMap) and not _was_on_demand(node.source):
        inputs = (_part("Gathered", "gather", node.source),)
    elif isinstance(node, ToDevice):
        content, inputs = (Delivery.send,), (_part("_PassAllocator", "pin", node.source),)
    elif isinstance(node, ToTensors):
        content = (as_tensors,)
    return content, inputs


def _groups(batch: Batch) -> Node:
    source, origin = batch.source, next(batch.walk())
    if batch.key is not None:
        source = _part("Keyed", "key", source, batch.key)
    is_plain = batch.collate is None and batch.grouping.timeout is None
    arrays = origin.columns if source.indexed and isinstance(origin, FromArrays) else []
    gathers = is_plain and arrays and all(array.dtype.kind not in "OSUT" for array in arrays)
    return _part("IndexGroups" if gathers else "Groups", "groups", source)


def _was_on_demand(node: Node) -> bool:
    paced = (isinstance(each, FromIterable) and not each.singly for each in node.walk())
    return node.traits.on_demand and not any(paced)
