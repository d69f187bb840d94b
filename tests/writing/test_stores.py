"""The same job against moto's S3 and against Azurite, with their own conditional writes."""

import pytest

import asyncpipe as ap
from asyncpipe.sources import stream_blocks
from tests.storage.conftest import no_real_credentials  # noqa: F401
from tests.storage.test_stores import azurite, s3, store  # noqa: F401
from tests.writing.support import failing_at

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_real_credentials")]


async def test_ranks_restart_and_are_read_back(store, tmp_path, monkeypatch, caplog):  # noqa: F811
    folder = f"{store.root}/{tmp_path.name}"

    def write(rank, bad):
        pipe = ap.range(40).shard(2, rank).map(failing_at(bad)).map(lambda n: [n, "x" * 300_000])
        return pipe.awrite(folder, "jsonl", max_rows=12, storage=store.storage)

    with pytest.raises(ZeroDivisionError):
        await write(0, 10)
    assert [len(await write(rank, None)) for rank in (1, 0, 1)] == [2, 3, 2]
    assert "conditional writes" not in caplog.text
    monkeypatch.setattr(stream_blocks, "Cutter", None)  # A scan would need it.
    rows = ap.read_jsonl(f"{folder}/", storage=store.storage, index=tmp_path / "index")
    assert sorted([row[0] async for row in rows.shuffle(seed=0)]) == list(range(40))
    assert store.keys(f"{tmp_path.name}/_asyncpipe/1/*") == [
        f"{tmp_path.name}/_asyncpipe/1/{number:08}.commit" for number in range(3)
    ]
