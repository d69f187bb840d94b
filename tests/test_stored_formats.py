"""What an earlier release stored must still open. Never regenerate the files in `stored`."""

import filecmp
import json
import shutil
import sys

import pytest

import asyncpipe as ap
from tests.index.test_hand_over import through_changes
from tests.stored import samples
from tests.stored.samples import STORED
from tests.support import plain, run_with_states, through_json

WITH_FILES = json.loads((STORED / "checkpoints-1-files.json").read_text())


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


@pytest.mark.parametrize("version", [1, 2])
def test_a_disk_cache_of_each_format(tmp_path, version):
    shutil.copytree(STORED / f"cache-{version}", tmp_path, dirs_exist_ok=True)
    run = ap.range(20).shuffle(seed=0).enumerate().cache(tmp_path).iterate()
    assert list(run) == list(ap.range(20).shuffle(seed=0).enumerate())
    assert [stage.name for stage in run.stats().stages] == ["cache"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    samples.lay_out_files(tmp_path / "files")
    monkeypatch.chdir(tmp_path / "files")


@pytest.mark.parametrize("name", WITH_FILES)
def test_checkpoints_of_format_1_over_files(files, name):
    items = WITH_FILES[name]["items"]
    for cut, state in WITH_FILES[name]["states"].items():
        rest, later = run_with_states(samples.checkpointed()[name], state=state)
        assert through_json(rest) == items[int(cut) :]
        # What a run that began in the old format saves must resume too.
        for step in 0, 1, len(rest) // 2:
            assert (
                plain(list(samples.checkpointed()[name].iterate(state=later[step]))) == rest[step:]
            )


FORMAT_2 = json.loads((STORED / "checkpoints-2.json").read_text())


@pytest.mark.parametrize("name", FORMAT_2)
def test_checkpoints_of_format_2(files, name):
    samples.write_long_files()
    for cut, state in FORMAT_2[name]["states"].items():
        rest = plain(list(samples.checkpointed_in_format_2()[name].iterate(state=state)))
        assert through_json(rest) == FORMAT_2[name]["items"][int(cut) :]


def test_an_index_of_format_1_is_not_built_again(files):
    samples.write_long_files()
    index = shutil.copy(STORED / "lines-1.index", "lines.index")
    assert list(samples.long_lines(index)) == list(samples.long_lines())
    assert filecmp.cmp(index, STORED / "lines-1.index", shallow=False)


@pytest.mark.slow
def test_a_loaders_state_of_format_1():
    pytest.importorskip("torch")
    from asyncpipe.torch import Loader

    saved = json.loads((STORED / "loader-1.json").read_text())
    loader = Loader(ap.range(20).shuffle(seed=0).batch(2))
    loader.load_state_dict(saved["state"])
    assert [batch.tolist() for batch in loader] == saved["rest"]


def test_checkpoints_of_format_1_resume_on_other_ranks(files):
    saved = json.loads((STORED / "checkpoints-1-ranks.json").read_text())
    runs = [samples.sharded(3, rank).iterate(state=saved["states"]) for rank in range(3)]
    rest = [name for run in runs for batch in run for name in batch]
    assert sorted(saved["seen"] + rest) == list(ap.list_files("*.*"))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="they hash Python 3.11's bytecode")
@pytest.mark.parametrize("name", samples.cached())
def test_disk_caches_of_format_1_over_files(files, tmp_path, name):
    shutil.copytree(STORED / "caches-1" / name.replace(" ", "-"), tmp_path / "cache")
    run = samples.cached()[name].cache(tmp_path / "cache").iterate()
    assert plain(list(run)) == plain(list(samples.cached()[name].iterate(epoch=0)))
    assert [stage.name for stage in run.stats().stages] == ["cache"]


def test_a_file_cache_entry_of_format_1(tmp_path):
    shutil.copytree(STORED / "file-cache-1", tmp_path, dirs_exist_ok=True)
    storage = samples.cached_storage(tmp_path, answer=pytest.fail)
    assert list(ap.read_lines(samples.URL, storage=storage)) == ["one", "two"]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="they hash Python 3.11's bytecode")
@pytest.mark.parametrize("name", samples.cached())
def test_a_state_over_a_cache_of_format_1_resumes_without_it(files, tmp_path, name):
    shutil.copytree(STORED / "caches-1" / name.replace(" ", "-"), tmp_path / "cache")
    pipe = samples.cached()[name].cache(tmp_path / "cache").repeat(4).shuffle(2, seed=0)
    whole = plain(list(pipe.iterate(epoch=0)))
    with pipe.iterate(epoch=0) as run:
        got = [next(run) for _ in range(len(whole) // 2)]
    shutil.rmtree(tmp_path / "cache")
    assert plain(got + list(pipe.iterate(state=run.state_dict()))) == whole


JOINED = json.loads((STORED / "checkpoints-1-joined.json").read_text())


@pytest.mark.parametrize("name", JOINED)
def test_joined_sources_of_format_1_resume_and_change_ranks(name):
    """Each job is a list of its ranks. A second one had itself gone on from the first."""
    for job in JOINED[name]:
        for rank, saved in enumerate(job):
            pipe = samples.joined(len(job), rank)[name]
            assert list(pipe.iterate(state=saved["state"])) == saved["rest"]
        outputs = through_changes(
            lambda *ranks: samples.joined(*ranks)[name],
            [4, 5, 1],
            lambda: 2,
            start={"state": [saved["state"] for saved in job]},
        )
        assert sorted(outputs) == sorted(n for saved in job for n in saved["rest"])


def test_a_checkpoint_of_format_1_over_unordered_images():
    pytest.importorskip("cv2")
    saved = json.loads((STORED / "checkpoints-1-images.json").read_text())
    rest = samples.unordered_images().iterate(state=saved["state"])
    assert sorted(saved["seen"] + [n for batch in rest for n in batch["n"]]) == [0, *range(2, 20)]
