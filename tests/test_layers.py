"""Imports point one way."""

import ast
from pathlib import Path

import asyncpipe

# Each may import only those after it.
LAYERS = [
    "__init__", "trainers", "torch", "dask", "constructors", "readers", "pipeline", "writing",
    "run", "service", "plan", "serving", "cache", "stages", "sources", "index", "lanes", "cuda",
    "image", "storage", "formats", "calls", "elements", "tuning", "core",
]  # fmt: skip


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_layer_imports_one_above_it():
    root = Path(asyncpipe.__file__).parent
    edges = {
        (path.relative_to(root).parts[0].removesuffix(".py"), name.split(".")[1])
        for path in root.rglob("*.py")
        for name in imported(path)
        if name.startswith("asyncpipe.")
    }
    assert ("stages", "core") in edges
    assert [edge for edge in edges if LAYERS.index(edge[0]) > LAYERS.index(edge[1])] == []
