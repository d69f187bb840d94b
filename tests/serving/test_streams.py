"""`service.stream`, for one request at a time and for batches."""

import asyncio
import contextvars
import itertools
import pickle
import threading
from contextlib import aclosing

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.serving import batched_streams, flat_map
from tests.support import plain, until

tenant = contextvars.ContextVar("tenant", default=None)


async def read(service, x, **options):
    """The outputs, with the error, if any, as the last."""
    outputs = []
    try:
        async for output in service.stream(x, **options):
            outputs.append(output)
    except Exception as error:
        outputs.append(error)
    return outputs


def read_all(service, inputs, **options):
    return asyncio.gather(*(read(service, x, **options) for x in inputs))


def count(n):
    yield from range(n)


async def count_later(n):
    for number in range(n):
        await asyncio.sleep(0)
        yield number


async def as_coroutine(n):
    return count(n)


def count_together(batch):
    for step in range(max(batch)):
        yield [100 * n + step if step < n else ap.END for n in batch]


async def count_together_later(batch):
    for step in count_together(batch):
        yield step


@pytest.mark.parametrize(
    "lane",
    [
        range,
        np.arange,
        count,
        count_later,
        as_coroutine,
        lambda n: list(range(n)),
        lambda n: count_later(n),
        lambda n: ap.range(n).map(abs),
    ],
)
async def test_each_caller_reads_their_own_outputs_in_order(lane):
    async def shuffled(x):
        for _ in range(x * 7 % 5):
            await asyncio.sleep(0)
        return x

    pipe = ap.requests().flat_map(lane).map(shuffled, concurrency=8).filter(lambda x: x % 3)
    async with pipe.batch(4).map(np.negative).unbatch().serve() as service:
        lengths = [0, 1, 50, 7, 20]
        assert await read_all(service, lengths) == [
            [-x for x in range(n) if x % 3] for n in lengths
        ]
        stats = service.stats()
    assert (stats.served, stats.pending, stats.latency_histogram.count) == (5, 0, 3)


async def test_streams_of_streams_keep_their_order():
    pipe = ap.requests().flat_map(count).flat_map(count_later).batch(3, collate=list)
    async with pipe.flat_map(count_together).unbatch().serve() as service:
        assert await read_all(service, [6, 4]) == [
            [100 * b + c for a in range(n) for b in range(a) for c in range(b)] for n in (6, 4)
        ]


async def test_a_service_without_flat_map_streams_its_one_result():
    async with ap.requests().filter(bool).map(str).serve() as service:
        one, [dropped] = await read_all(service, [1, 0])
    assert (one, type(dropped)) == (["1"], ap.Dropped)


async def test_a_service_with_flat_map_says_how_to_call_it():
    async with ap.requests().flat_map(lambda x: x).serve() as service:
        for call in service([1]), service.many([[1]]):
            with pytest.raises(ap.ArgumentError, match=r"service\.stream"):
                await call
        [error] = await read(service, 5)
        assert "use map" in str(error)
        with pytest.raises(ap.ArgumentError, match="timeout"):
            service.stream([1], timeout=-1)


@pytest.mark.parametrize("lane", [count, count_later])
async def test_an_error_comes_after_the_outputs_before_it_and_to_its_caller_alone(lane):
    async with ap.requests().flat_map(lane).map(lambda x: 6 // (3 - x)).serve() as service:
        [*before, error], whole, [early] = await read_all(service, [9, 3, "x"])
    assert before == whole == [2, 3, 6]
    assert (type(error), type(early)) == (ZeroDivisionError, TypeError)


async def test_on_error_leaves_one_output_out(caplog):
    async def handler(error, element):
        if element == 4:
            raise error

    def invert(x):
        return 1 / (x % 2)

    pipe = ap.requests().flat_map(count)
    async with pipe.map(invert, on_error="skip").serve() as service:
        assert await read(service, 6) == [1, 1, 1]
        assert service.stats().pipeline.stages[-1].skipped == 3
    assert "map(invert) skipped" in caplog.text
    async with pipe.map(invert, on_error=handler).serve() as service:
        assert list(map(type, await read(service, 6))) == [float, float, ZeroDivisionError]


async def test_a_request_that_another_service_dropped_is_no_filtered_output():
    inner = ap.requests().filter(bool).serve()
    async with inner, ap.requests().flat_map(count).map(inner).serve() as outer:
        assert list(map(type, await read(outer, 2))) == [ap.Dropped]


class Endless:
    """Counts what it has made, and how many of its generators are open."""

    made = open = 0

    def sync(self, x):
        self.open += 1
        try:
            while True:
                self.made += 1
                yield x
        finally:
            self.open -= 1

    async def later(self, x):
        generator = self.sync(x)
        try:
            for output in generator:
                yield output
        finally:
            generator.close()

    def pipe(self, kind, batched):
        if batched:
            return ap.requests().batch(4, collate=list).flat_map(getattr(self, kind)).unbatch()
        return ap.requests().flat_map(getattr(self, kind)).map(lambda x: x)


every_kind = pytest.mark.parametrize(
    ("kind", "batched"), list(itertools.product(["sync", "later"], [False, True]))
)


@every_kind
async def test_a_stream_waits_for_its_reader_holds_up_nobody_and_ends_with_it(kind, batched):
    endless = Endless()
    async with endless.pipe(kind, batched).serve(max_pending=2) as service:
        async with aclosing(service.stream(1)) as idle:
            assert await anext(idle) == 1
            await until(lambda: endless.made >= 16)
            await asyncio.sleep(0.03)
            assert endless.made <= 18
            async for _ in service.stream(2):
                [error] = await read(service, 3)
                assert type(error) is ap.Overloaded
                break
            await until(lambda: endless.open == 1)
            assert [await anext(idle) for _ in range(100)] == [1] * 100
        await until(lambda: not endless.open)
        stats = service.stats()
    assert (stats.pending, stats.cancelled, stats.rejected) == (0, 2, 1)


async def test_large_outputs_are_made_one_ahead():
    endless = Endless()
    async with endless.pipe("later", False).serve() as service:
        async with aclosing(service.stream(bytes(9 << 20))) as stream:
            await anext(stream)
            await asyncio.sleep(0.03)
        assert endless.made == 2


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("leave", ["cancel", "timeout"])
async def test_a_caller_who_leaves_cancels_the_step_in_progress(leave, batched):
    events = []

    async def hang(x):
        try:
            yield x
            events.append("waits")
            await asyncio.Event().wait()
        finally:
            events.append("closed")

    pipe = (
        ap.requests().batch(2).flat_map(hang).unbatch() if batched else ap.requests().flat_map(hang)
    )
    async with pipe.serve() as service:
        call = asyncio.create_task(read(service, 7, timeout=0.3 if leave == "timeout" else None))
        await until(lambda: events)
        if leave == "cancel":
            call.cancel()
        else:
            assert list(map(type, await call))[1:] == [TimeoutError]
        await until(lambda: events == ["waits", "closed"])
        assert service.stats().pending == 0


@every_kind
async def test_shutdown_ends_a_stream_that_nobody_reads(kind, batched, monkeypatch):
    monkeypatch.setattr("asyncpipe.service._UNREAD_SECONDS", 0.01)
    endless = Endless()
    async with endless.pipe(kind, batched).serve() as service:
        stream = service.stream(1)
        await anext(stream)
    await until(lambda: not endless.open)
    assert len(asyncio.all_tasks()) == 1
    with pytest.raises(ap.PipelineError, match="stopped"):
        async for output in stream:
            assert output == 1


async def test_shutdown_waits_for_a_stream_that_is_being_read():
    async with ap.requests().flat_map(count).serve() as service:
        call = asyncio.create_task(read(service, 200))
        await asyncio.sleep(0)
    assert await call == list(range(200))


async def test_a_crash_reaches_every_stream():
    def leave(x):
        yield x
        raise SystemExit

    async with ap.requests().flat_map(leave).serve() as service:
        for *_, error in await read_all(service, range(3)):
            assert type(error.__cause__) is SystemExit
        assert not service.running


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_generator_has_its_callers_context_and_may_reuse_its_buffer(is_async):
    def fill(n):
        tenant.set(f"{tenant.get()}!")
        row, seen = np.zeros(1, int), []
        for row[0] in range(n):
            seen.append(tenant.get())
            yield {"row": row, "seen": seen}

    async def fill_later(n):
        for output in fill(n):
            yield output

    async def caller(name):
        tenant.set(name)
        return plain(await read(service, 3))

    pipe = ap.requests().flat_map(fill_later if is_async else fill)
    async with pipe.map(lambda output: (output, tenant.get())).serve() as service:
        assert await asyncio.gather(caller("a"), caller("b")) == [
            [({"row": [n], "seen": [name] * (n + 1)}, name) for n in range(3)]
            for name in ("a!", "b!")
        ]


async def test_sync_generators_share_one_thread_but_not_their_torch_modes():
    torch = pytest.importorskip("torch")

    def generate(grad):
        with torch.set_grad_enabled(grad):
            for _ in range(20):
                yield torch.is_grad_enabled(), threading.get_ident()

    async with ap.requests().flat_map(generate).serve() as service:
        on, off = await read_all(service, [True, False])
    thread = on[0][1]
    assert (set(on), set(off)) == ({(True, thread)}, {(False, thread)})
    assert thread != threading.get_ident()


@pytest.mark.parametrize("generate", [count_together, count_together_later])
async def test_a_batch_streams_a_row_to_each_caller_until_its_end(generate):
    pipe = ap.requests().batch(4, collate=list).flat_map(generate).map(lambda rows: {"token": rows})
    async with pipe.unbatch().map(lambda row: row["token"]).serve() as service:
        lengths = [3, 0, 40, 1, 5, 2]
        assert await read_all(service, lengths) == [
            [100 * n + i for i in range(n)] for n in lengths
        ]
        assert service.stats().batch_sizes == {2: 1, 4: 1}


async def test_a_caller_is_done_at_their_end_and_the_generator_at_the_last():
    steps = []

    def generate(batch):
        for step in itertools.count():
            steps.append(step)
            yield [step if step < n else ap.END for n in batch]

    async with ap.requests().batch(2).flat_map(generate).unbatch().serve() as service:
        long = service.stream(100)
        assert await asyncio.gather(read(service, 2), anext(long)) == [[0, 1], 0]
        assert len(steps) < 20
        assert [output async for output in long] == list(range(1, 100))
    assert steps == list(range(101))
    assert pickle.loads(pickle.dumps(ap.END)) is ap.END


async def test_a_slow_reader_does_not_slow_its_batch_and_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr(batched_streams, "_BYTES_BEHIND", 100_000)
    async with ap.requests().batch(2, collate=list).flat_map(count_together).unbatch().serve() as s:
        for length, keeps_up in (100, True), (600, False):
            slow = s.stream(length)
            quick, first = await asyncio.gather(read(s, length), anext(slow))
            rest = []
            try:
                async for output in slow:
                    rest.append(output)
            except ap.Overloaded:
                assert 100 < len(rest) < 400
            assert len(quick) == length
            assert [first, *rest] == quick[: len(rest) + 1]
            assert (len(rest) + 1 == length) == keeps_up


async def test_batches_stream_one_at_a_time_but_a_long_one_gives_way(monkeypatch):
    monkeypatch.setattr(flat_map, "_SECONDS_ALONE", (0.3,))
    opened = []

    async def generate(batch):
        opened.append(batch.tolist())
        yield batch
        if 0 in batch:
            await asyncio.Event().wait()

    async with ap.requests().batch(8).flat_map(generate).unbatch().serve() as service:
        endless = asyncio.create_task(read(service, 0))
        await until(lambda: opened)
        assert await read_all(service, [1, 2, 3]) == [[1], [2], [3]]
        endless.cancel()
    assert opened == [[0], [1, 2, 3]]


@pytest.mark.parametrize("fails_at", [0, 2])
@pytest.mark.parametrize("where", ["generator", "map"])
@pytest.mark.parametrize("row", [int, np.int32, lambda x: {"ids": np.array([x]), "text": "a"}])
async def test_a_bad_input_fails_alone_even_in_the_middle_of_a_stream(row, where, fails_at):
    def checked(here, step):
        if here == where and 300 + fails_at in step:
            raise ValueError("bad")
        return step

    def generate(batch):
        return (checked("generator", step) for step in count_together(batch))

    def rows(step):
        return [x if x is ap.END else row(x) for x in checked("map", step)]

    pipe = ap.requests().batch(8, collate=list).flat_map(generate).map(rows).unbatch()
    async with pipe.serve() as service:
        results = await read_all(service, range(8))
    assert str(results[3].pop()) == "bad"
    lengths = {n: fails_at if n == 3 else n for n in range(8)}
    assert plain(results) == plain([[row(100 * n + i) for i in range(lengths[n])] for n in lengths])


@pytest.mark.parametrize("cause", ["other outputs", "fewer outputs", "forgotten outputs"])
async def test_a_stream_is_never_spliced_from_two_different_runs(cause, monkeypatch):
    runs = itertools.count()
    if cause == "forgotten outputs":
        monkeypatch.setattr(batched_streams, "_BYTES_REMEMBERED", 0)

    def generate(batch):
        run = next(runs)
        for _ in range(1 if run and cause == "fewer outputs" else 2):
            yield [run if cause == "other outputs" else 0] * len(batch)
        if not run:
            raise ValueError("secret")

    async with ap.requests().batch(2).flat_map(generate).unbatch().serve() as service:
        for *outputs, error in await read_all(service, [1, 2]):
            assert (outputs, type(error)) == ([0, 0], ap.PipelineError)


async def test_a_step_with_too_few_rows_is_an_error():
    async with ap.requests().batch(2).flat_map(lambda b: [b, b[1:]]).unbatch().serve() as service:
        results = await read_all(service, [1, 2])
    assert [(first, type(error)) for first, error in results] == [
        (1, ap.ElementError),
        (2, ap.ElementError),
    ]
