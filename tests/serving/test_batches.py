"""Which requests share a batch, what a failure costs, and what comes out of `unbatch`."""

import asyncio
import contextvars
import logging
import threading

import numpy as np
import pytest

import asyncpipe as ap
from tests.serving.test_service import Model, outcomes
from tests.support import plain, until


async def test_a_bad_input_is_found_by_halving_and_logged_in_its_callers_context(caplog):
    request_id, logged_for = contextvars.ContextVar("request_id", default=None), []

    async def caller(x):
        request_id.set(x)
        return await service(x)

    caplog.handler.addFilter(note := lambda record: not logged_for.append(request_id.get()))
    model, inputs = Model(), [*range(20), -20, *range(21, 32)]
    async with model.service(size=32) as service:
        results = await asyncio.gather(*map(caller, inputs), return_exceptions=True)
    caplog.handler.removeFilter(note)
    assert str(results.pop(20)) == "negative in [-20]"
    assert results == [2 * x for x in inputs if x >= 0]
    assert list(map(len, model.batches)) == [32, 16, 16, 8, 8, 4, 4, 2, 2, 1, 1]
    assert "a batch of 32 requests failed" in caplog.messages[0]
    assert "bad input" in caplog.messages[1] and "map(Model)" in caplog.messages[1]
    assert logged_for == [None, -20]


async def test_a_model_that_is_down_does_not_flood_the_log(caplog):
    async with Model().service(size=8) as service:
        await outcomes(service, range(-400, 0))
    assert 10 <= len(caplog.get_records("call")) <= 12 * 5
    assert {record.levelno for record in caplog.get_records("call")} == {logging.WARNING}


@pytest.mark.parametrize("odd", [np.ones((3, 2)), np.ones((2, 2), np.float32), [1.0], "text"])
async def test_one_odd_input_costs_one_more_call(odd, caplog):
    inputs = [np.ones((2, 2))] * 9 + [odd] + [np.ones((2, 2))] * 22
    async with ap.requests().batch(32).unbatch().serve() as service:
        assert plain(await outcomes(service, inputs)) == plain(inputs)
        assert service.stats().batch_sizes == {1: 1, 31: 1}
    assert not caplog.messages


async def test_a_list_becomes_an_array_whatever_the_length_of_its_neighbours():
    async with ap.requests().batch(8).unbatch().serve() as service:
        results = await outcomes(service, [[1, 2], [3], [4, 5], ["a"], ["b", "c"]])
        assert list(map(type, results)) == [np.ndarray] * 3 + [list] * 2
        assert service.stats().batch_sizes == {1: 1, 2: 2}


async def test_only_equal_keys_share_a_batch_and_a_bad_key_fails_alone():
    model = Model()
    pipe = ap.requests().batch(4, key=lambda x: [] if x == 7 else 6 // (x % 4)).map(model)
    async with pipe.unbatch().serve() as service:
        results = await outcomes(service, range(40))
        assert await service(1) == 2
    for x, result in enumerate(results):
        bad = ap.ElementError if x == 7 else None if x % 4 else ZeroDivisionError
        assert type(result) is bad if bad else result == 2 * x
    assert all(len({x % 4 for x in batch}) == 1 for batch in model.batches)
    assert max(map(len, model.batches)) > 1


@pytest.mark.parametrize("after", [lambda p: p, lambda p: p.map(np.ndarray.tolist)])
async def test_partial_batches_go_to_every_replica(after):
    both = threading.Barrier(2, timeout=20)

    def make(index):
        return lambda batch: (both.wait(), np.full(len(batch), index))[1]

    pipe = after(ap.requests().batch(32).map(ap.per_worker(make), concurrency=2))
    async with pipe.unbatch().serve() as service:
        first = asyncio.create_task(service(0))
        await until(lambda: both.n_waiting)
        assert {await service(1), await first} == {0, 1}


def with_constants(batch):
    return {"y": batch, "model": "v1", "step": 3, "none": None, "more": {"scale": np.array(0.5)}}


async def test_constant_fields_go_to_every_caller():
    pipe = ap.requests().batch(4).map(with_constants).unbatch()
    async with pipe.serve() as service:
        results = await outcomes(service, range(6))
        assert max(service.stats().batch_sizes) == 4
    assert plain(results) == [plain(with_constants(x)) for x in range(6)]
    assert results[0]["more"]["scale"] is not results[1]["more"]["scale"]
    offline = ap.range(6).batch(4).map(with_constants).unbatch()
    assert plain(list(offline)) == plain(results)
    assert plain(list(offline.batch(6)))[0]["model"] == ["v1"] * 6
    with pytest.raises(ap.ElementError, match="one int"):
        list(ap.from_iterable([{"a": 1, "b": "x"}]).unbatch())


async def test_a_list_of_fixed_length_is_not_halved_until_it_fits():
    pipe = ap.requests().batch(8).map(lambda b: {"y": b, "labels": ["cat", "dog"]}).unbatch()
    async with pipe.serve() as service:
        assert set(map(type, await outcomes(service, range(8)))) == {ap.ElementError}


async def test_an_object_that_is_as_long_as_the_batch_is_not_dealt_out():
    class Cache:
        def __len__(self):
            return 2

        def __iter__(self):
            return iter(["layer 0 of all callers", "layer 1 of all callers"])

    pipe = ap.requests().batch(2).map(lambda b: {"y": b, "cache": Cache()}).unbatch()
    async with pipe.serve() as service:
        assert all("is a Cache" in str(error) for error in await outcomes(service, range(2)))


@pytest.mark.slow
async def test_the_output_of_a_transformers_model():
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
    bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes)).eval()

    def model(ids):
        return bert(torch.as_tensor(ids), output_hidden_states=True)

    inputs = [[n, 1] for n in range(3)]  # As many as there are hidden states.
    async with ap.requests().batch(8).map(model).unbatch().serve() as service:
        served = await outcomes(service, inputs)
    offline = list(ap.from_iterable(inputs).batch(2).map(model).unbatch())
    for ids, row in zip(inputs * 2, served + offline, strict=True):
        alone = model([ids])
        assert type(row) is type(alone) and row.pooler_output is row["pooler_output"]
        torch.testing.assert_close(row.pooler_output, alone.pooler_output[0])
        torch.testing.assert_close(row.hidden_states, [state[0] for state in alone.hidden_states])
    assert served[0].last_hidden_state.grad_fn is None


@pytest.mark.parametrize("options", [{}, {"executor": "thread", "concurrency": 1}])
@pytest.mark.parametrize("wrap", [lambda out: out, lambda out: out[:], lambda out: {"y": out}])
async def test_a_model_may_reuse_its_output_buffer(wrap, options):
    out = np.zeros((2, 3))

    def model(batch):
        out[:] = batch[:, None]
        return wrap(out)

    async with ap.requests().batch(2).map(model, **options).unbatch().serve() as service:
        results = await outcomes(service, range(40))
    assert plain(results) == [plain(wrap(np.full(3, x))) for x in range(40)]


@pytest.mark.parametrize("options", [{}, {"executor": "thread", "concurrency": 1}])
async def test_a_model_may_reuse_a_list_beside_an_array(options):
    out, names = np.zeros(2), [None, None]

    def model(batch):
        out[: len(batch)], names[:] = batch, map(str, batch)
        return {"y": out[: len(batch)], "name": names}

    async with ap.requests().batch(2).map(model, **options).unbatch().serve() as service:
        assert await outcomes(service, range(40)) == [{"y": x, "name": str(x)} for x in range(40)]


async def test_a_model_that_turns_out_to_be_async_is_awaited_and_cancelled_for_those_who_left():
    model = Model()
    async with ap.requests().batch(4).map(lambda b: model(b)).unbatch().serve() as service:
        good, bad = await outcomes(service, [1, -1])
        assert (good, type(bad)) == (2, ValueError)
        model.go.clear()
        stuck = asyncio.create_task(service(7))
        await until(lambda: [7] in model.batches)
        model.go = asyncio.Event()
        model.go.set()
        stuck.cancel()
        assert await service(3, timeout=20) == 6


async def test_a_batch_that_waits_for_a_thread_is_formed_again_without_those_who_left():
    go, batches = threading.Event(), []

    def model(batch):
        batches.append(batch.tolist())
        go.wait()
        return batch

    async with ap.requests().batch(2).map(model).unbatch().serve() as service:
        calls = [asyncio.create_task(service(x)) for x in range(4)]
        await until(lambda: batches and service.stats().batch_sizes == {2: 2})
        calls.pop(2).cancel()
        go.set()
        assert await asyncio.gather(*calls) == [0, 1, 3]
    assert batches == [[0, 1], [3]]
