import pytest

from asyncpipe.index import layout
from tests.storage.conftest import quick_and_direct, server  # noqa: F401


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    """So that small files have many. An index of such blocks is this test's alone."""
    monkeypatch.setattr(layout, "_SMALLEST_BLOCK", 256)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
