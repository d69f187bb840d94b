import collections
import json
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import asyncpipe as ap

torch = pytest.importorskip("torch")

from asyncpipe.torch import Loader  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "examples" / "torchrun_resume.py"


def shuffled():
    return ap.range(20).shuffle(seed=0).batch(4)


def values(batches):
    return [batch.tolist() for batch in batches]


def test_arrays_become_tensors_without_a_copy():
    Pair = collections.namedtuple("Pair", "array names")
    array = np.arange(6.0)
    element = {"pair": Pair(array, ["a", "b"]), "ragged": [array[:2]], "text": np.array(["x"])}
    (got,) = Loader(ap.from_iterable([element]))
    assert got["pair"].array.data_ptr() == got["ragged"][0].data_ptr() == array.ctypes.data
    assert got["pair"].names == ["a", "b"]
    assert got["text"] is element["text"]


def test_arrays_that_no_tensor_can_share_are_copied():
    numbers = np.arange(4)
    odd = [numbers[::-1], numbers.astype(">i4"), np.broadcast_to(numbers, (2, 4))]
    odd += [numbers[None][::-1], np.zeros(1, "i1,i8")["f1"], np.zeros(1, "i8,i1")["f0"]]
    assert values(Loader(ap.from_iterable(odd))) == values(odd)


def test_a_tokenizers_batch_keeps_its_methods():
    class Encoding(collections.UserDict):
        def to(self, device):
            return {key: value.to(device) for key, value in self.items()}

    encoding = Encoding(ids=np.arange(2))
    (got,) = Loader(ap.from_iterable([encoding]))
    assert got.to("cpu")["ids"].tolist() == [0, 1]
    assert isinstance(encoding["ids"], np.ndarray)


def test_tensors_of_any_kind_are_batched():
    class Picture(torch.Tensor):
        pass

    picture = torch.ones(2).as_subclass(Picture)
    for pair in ([picture, picture], [picture, torch.ones(2)]):
        assert values(ap.from_iterable(pair).batch(2)) == [[[1, 1], [1, 1]]]
    for pair in ([None, picture], [picture, None]):
        with pytest.raises(ap.ElementError, match="NoneType"):
            list(ap.from_iterable(pair).padded_batch(2))
    halves = [torch.ones(n, dtype=torch.bfloat16) for n in (1, 2)]
    [batch] = ap.from_iterable(halves).padded_batch(2)
    assert (batch.dtype, batch.tolist()) == (torch.bfloat16, [[1, 0], [1, 1]])


def test_a_cache_of_tensor_rows_holds_each_row_once(tmp_path):
    table = torch.arange(200 * 500).reshape(200, 500)
    pipe = ap.from_iterable(table).cache(tmp_path)
    assert values(pipe) == values(pipe) == table.tolist()
    [path] = tmp_path.iterdir()
    assert path.stat().st_size < 2 * table.nbytes


def test_a_disk_cache_tells_tensors_apart(tmp_path):
    odd = [torch.ones(3, 3)[:1, 0], torch.ones(0), torch.tensor(1j).conj()]
    for tensor in [*map(torch.tensor, ([1], [1.0], [2**60], [2**60 + 1])), *odd]:
        [got] = ap.from_iterable([tensor]).cache(tmp_path)
        assert (got.dtype, got.tolist()) == (tensor.dtype, tensor.tolist())


def test_length():
    unknown = ap.range(10).filter(bool)
    assert len(Loader(shuffled())) == 5
    assert (len(Loader(unknown, 4)), len(list(Loader(unknown, 4)))) == (4, 9)
    with pytest.raises(TypeError, match="length="):
        len(Loader(unknown))


def test_each_pass_is_the_next_epoch_unless_set():
    loader = Loader(shuffled())
    passes = [values(loader), values(loader)]
    loader.set_epoch(7)
    passes.append(values(loader))
    assert passes == [values(shuffled().iterate(epoch=epoch)) for epoch in (0, 1, 7)]
    assert loader.epoch == 7


@pytest.mark.parametrize("cut", range(6))
def test_resume_at_any_step(cut):
    loader = Loader(shuffled())
    loader.set_epoch(3)
    batches = iter(loader) if cut else None
    received = [next(batches).tolist() for _ in range(cut)]
    restored = Loader(shuffled())
    restored.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert (restored.epoch, restored.state_dict()) == (3, loader.state_dict())
    restored.set_epoch(3)
    assert received + values(restored) == values(shuffled().iterate(epoch=3))
    assert values(restored) == values(shuffled().iterate(epoch=4))


def test_after_a_restore_epochs_go_forward_with_the_saved_seeds():
    first, second = (Loader(ap.range(50).shuffle().batch(10)) for _ in range(2))
    first.set_epoch(2)
    list(first)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ap.PipelineError, match=r"range\(loader.epoch"):
        second.set_epoch(0)
    second.set_epoch(3)
    assert values(second) == values(first)


def test_a_state_before_any_pass_does_not_use_up_an_epoch():
    loader = Loader(shuffled())
    loader.state_dict()
    assert values(loader) == values(shuffled())


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_dataloader_workers_are_refused():
    wrapped = torch.utils.data.DataLoader(Loader(shuffled()), batch_size=None, num_workers=2)
    batches = iter(wrapped)
    try:
        with pytest.raises(ap.PipelineError, match="executor='process'"):
            list(batches)
    finally:
        # Left to the garbage collector, this blocks some later test for 5 s a worker.
        batches._shutdown_workers()


def test_bad_arguments():
    with pytest.raises(TypeError, match="from_iterable"):
        Loader([1, 2])
    with pytest.raises(ValueError, match="'stop', 'keep'"):
        Loader(shuffled(), uneven="pad")


def test_a_probing_iter_and_a_first_look_keep_a_loaded_state():
    loader = Loader(shuffled())
    batches = iter(loader)
    next(batches), next(batches)
    restored = Loader(shuffled())
    restored.load_state_dict(loader.state_dict())
    iter(restored)
    next(iter(restored))
    restored.sampler.set_epoch(0)
    assert values(restored) == values(batches)


def test_the_state_of_a_run_can_be_loaded():
    with shuffled().iterate(epoch=2) as run:
        next(run)
        loader = Loader(shuffled())
        loader.load_state_dict(run.state_dict())
        assert (loader.epoch, values(loader)) == (2, values(run))


def test_indexed_files_have_a_length_and_resume_on_other_ranks(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(24)))

    def share(ranks, rank):
        lines = ap.read_lines(tmp_path / "a.txt", index=tmp_path / "index").shuffle(seed=0)
        return Loader(lines.shard(ranks, rank).map(int).batch(2))

    old = [share(2, rank) for rank in range(2)]
    seen = []
    for loader in old:
        assert len(loader) == 6
        loader.set_epoch(1)
        seen += next(iter(loader)).tolist()
    for rank in range(5):
        new = share(5, rank)
        new.load_state_dict([loader.state_dict() for loader in old])
        seen += torch.cat(list(new)).tolist()
    assert sorted(seen) == list(range(24))


def test_states_are_flat_and_have_the_same_keys(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    loader = Loader(ap.read_lines(tmp_path / "a.txt").shuffle(2))
    states = [loader.state_dict(), *(loader.state_dict() for _ in loader), loader.state_dict()]
    assert len({tuple(state) for state in states}) == 1
    assert not any(isinstance(value, dict | list) for state in states for value in state.values())


def test_a_damaged_or_foreign_state_is_refused():
    loader = Loader(shuffled())
    next(iter(loader))
    state = loader.state_dict()
    for bad, message in [
        (None, "state_dict"),
        ([], "state_dict"),
        (state | {"loader_version": 2}, "upgrade"),
        (state | {"epoch": 1}, "damaged"),
        (state | {"states": state["states"][:-9]}, "damaged"),
        (Loader(ap.range(3)).state_dict(), "another pipeline"),
    ]:
        with pytest.raises(ap.StateError, match=message):
            Loader(shuffled()).load_state_dict(bad)
    with pytest.raises(ap.StateError, match="live"):
        Loader(ap.from_iterable(iter([1]))).state_dict()


def test_leaving_the_loop_closes_the_pass():
    closed = []

    def numbers():
        try:
            yield from range(100)
        finally:
            closed.append(True)

    loader = Loader(ap.from_iterable(numbers))
    for _ in loader:
        break
    assert closed
    assert list(pickle.loads(pickle.dumps(Loader(ap.range(3))))) == [0, 1, 2]


@pytest.mark.slow
def test_two_ranks_with_uneven_data(tmp_path):
    torchrun = runpy.run_path(str(EXAMPLE))["torchrun"]
    ranks = Path(__file__).with_name("two_ranks.py")
    job = torchrun(ranks, tmp_path, capture_output=True, text=True, timeout=110)
    assert job.returncode == 0, job.stderr
    assert sorted(path.name for path in tmp_path.glob("passed-*")) == ["passed-0", "passed-1"]
    assert "stops on all ranks after 2 steps, because rank 1 has run out" in job.stderr


@pytest.mark.slow
def test_the_torchrun_example_leaves_no_thread_that_could_abort_its_exit(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    example["write_data"](tmp_path)
    checker = Path(__file__).with_name("gloo_threads.py")
    job = example["torchrun"](checker, EXAMPLE, tmp_path, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("no gloo thread is left") == 2


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_the_torchrun_example_is_killed_resumes_and_validates_once(tmp_path):
    job = subprocess.run([sys.executable, EXAMPLE, tmp_path], capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert "resuming after step 20" in job.stdout
    assert "validated 207 samples, 207 distinct" in job.stdout
    seen, totals = collections.Counter(), set()
    for rank in range(2):
        rows = list(map(json.loads, (tmp_path / f"steps-{rank}.jsonl").read_text().splitlines()))
        steps = {step: (epoch, ids) for step, epoch, ids in rows}
        assert len(rows) > len(steps)  # Those since the checkpoint ran twice, on the same samples.
        assert all(steps[step] == (epoch, ids) for step, epoch, ids in rows)
        totals.add(len(steps))
        seen.update((epoch, i) for epoch, ids in steps.values() for i in ids)
    assert len(totals) == 1
    assert set(seen.values()) == {1}
    assert {epoch for epoch, _ in seen} == {0, 1, 2}
