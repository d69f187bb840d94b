"""An object store on loopback, as the place of the data and of the index."""

import pytest

import asyncpipe as ap
from asyncpipe.sources.stream_blocks import StreamBlocks
from tests.index.corpus import contents, numbers
from tests.index.test_hand_over import through_changes
from tests.storage.conftest import no_real_credentials  # noqa: F401
from tests.storage.test_cloud import options, s3  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("place", ["s3://box/kept/", "s3://box/kept.index", "s3://box/data/_index"])
def test_other_machines_and_ranks_use_the_index(s3, options, place, tmp_path, monkeypatch):  # noqa: F811
    def upload(counts):
        for number, content in enumerate(contents("jsonl", counts)):
            s3.put_object(Bucket="box", Key=f"data/{number}.jsonl", Body=content)

    def records(machine):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        return ap.read_jsonl("s3://box/data/", storage=ap.Storage(options=options), index=place)

    def make(ranks, rank):
        return records(f"{ranks}-{rank}").shuffle(seed=0).shard(ranks, rank)

    upload([20, 30, 10])
    assert len(records("first")) == 60
    with monkeypatch.context() as patch:
        patch.setattr(StreamBlocks, "layout", pytest.fail)
        assert sorted(numbers(through_changes(make, [3, 2], lambda: 7))) == list(range(60))
    upload([20, 30, 15])
    assert numbers(records("first")) == list(range(65))
