"""What an earlier release stored must still open. Never regenerate the files in `stored`."""

import json
import shutil
from pathlib import Path

import asyncpipe as ap
from tests.support import plain

STORED = Path(__file__).parent / "stored"


def lane(n):
    return ap.range(10 * n, 10 * n + n % 7).shuffle()


def pipelines():
    """Between them they have every kind of position that needs no file."""
    lanes = ap.range(60).shuffle(seed=1).shard(2, 1).interleave(lane, 3, 2)
    numbers = lanes.filter(lambda x: x % 3).shuffle(9).random_map(lambda x, rng: x + 1, seed=2)
    tokens = ap.from_iterable(lambda: range(50)).flat_map(lambda x: [[x] * (x % 5 + 1)] * 2)
    mixed = ap.mix([ap.range(30).repeat(2), ap.from_arrays(list(range(40))).map(int)], seed=3)
    return {
        "training": numbers.enumerate().take(60).batch(4).prefetch(),
        "text": ap.zip(tokens.pack(8, eos=0), tokens.bucket_by_length(len, [3], [3, 2]).unbatch()),
        "streams": ap.concatenate(mixed.skip(2).cache(), ap.range(9)).shard(2, 0).window(3, 2),
    }


def test_checkpoints_of_format_1():
    saved = json.loads((STORED / "checkpoints-1.json").read_text())
    assert saved.keys() == pipelines().keys()
    for name, pipe in pipelines().items():
        rest = plain(list(pipe.iterate(state=saved[name]["state"])))
        assert json.loads(json.dumps(rest)) == saved[name]["rest"]


def test_a_disk_cache_of_format_1(tmp_path):
    shutil.copytree(STORED / "cache-1", tmp_path, dirs_exist_ok=True)
    run = ap.range(20).shuffle(seed=0).enumerate().cache(tmp_path).iterate()
    assert list(run) == list(ap.range(20).shuffle(seed=0).enumerate())
    assert [stage.name for stage in run.stats().stages] == ["cache"]
