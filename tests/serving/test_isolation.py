"""What a caller gets never depends on, or reveals, the other callers."""

import asyncio
import collections
import contextvars
import pickle

import numpy as np
import pytest

import asyncpipe as ap
from tests.serving.test_service import outcomes
from tests.support import plain

tenant = contextvars.ContextVar("tenant", default=None)


def swap_tenant(name):
    before = tenant.get()
    tenant.set(name)
    return before


async def swap_tenant_later(name):
    await asyncio.sleep(0)
    return swap_tenant(name)


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (swap_tenant, {}),
        (swap_tenant, {"executor": "loop"}),
        (swap_tenant, {"executor": "thread", "timeout": 9, "retries": 1}),
        (swap_tenant_later, {"concurrency": 2}),
        (swap_tenant_later, {"timeout": 9, "retries": 1}),
        (lambda name: swap_tenant_later(name), {}),
    ],
)
async def test_each_call_sees_the_context_variables_of_its_own_caller(fn, options):
    async def caller(number):
        tenant.set(number)
        return await service(f"set by {number}")

    pipe = ap.requests().map(fn, **options).batch(4, collate=list).unbatch()
    async with pipe.map(lambda before: (before, tenant.get())).serve() as service:
        results = await asyncio.gather(*map(caller, range(30)))
    assert results == [(number, f"set by {number}") for number in range(30)]


async def test_nothing_set_in_a_batch_a_worker_or_an_error_handler_is_left_for_others():
    seen = []

    async def handler(error, element):
        seen.append(swap_tenant(element))

    batched = ap.requests().batch(1).map(lambda batch: [swap_tenant("batch")]).unbatch()
    in_worker = ap.requests().map(swap_tenant, executor="process", concurrency=1)
    for pipe in batched, in_worker:
        async with pipe.serve() as service:
            assert [await service(name) for name in "abc"] == [None] * 3
    async with ap.requests().map(int, on_error=handler).serve() as service:
        await outcomes(service, "abc")
    assert seen == [None] * 3


@pytest.mark.parametrize("wrap", [lambda parts: parts, lambda parts: {"scores": parts}])
async def test_a_tuple_of_one_result_for_each_caller_is_never_transposed(wrap):
    pipe = ap.requests().batch(8, collate=list).map(lambda batch: wrap(tuple(batch))).unbatch()
    async with pipe.serve() as service:
        for count in 2, 3, 2:
            results = await outcomes(service, [[n] * count for n in range(count)])
            assert {type(result) for result in results} == {ap.ElementError}


async def test_a_tuple_of_fields_is_dealt_out_by_row_at_any_batch_size():
    async with ap.requests().batch(8).map(lambda b: (b, -b)).unbatch().serve() as service:
        for count in 2, 3, 2:
            assert await outcomes(service, range(count)) == [(n, -n) for n in range(count)]
        assert max(service.stats().batch_sizes) > 1


@pytest.mark.parametrize("kind", [list, np.array])
async def test_a_constant_as_long_as_its_batch_is_never_dealt_out(kind):
    pipe = ap.requests().batch(8).map(lambda b: {"y": b, "classes": kind([7, 8])}).unbatch()
    async with pipe.serve() as service:
        for count in 2, 2, 4, 1, 2:
            for result in await outcomes(service, range(count)):
                assert type(result) is ap.ElementError and "map after unbatch" in str(result)


@pytest.mark.parametrize(("first", "calls"), [(1, [1, 8, 8]), (8, [8, 4, 4, 8, 8])])
async def test_fields_need_one_batch_of_another_size(first, calls, caplog):
    sizes = []

    def model(batch):
        sizes.append(len(batch))
        return {"y": batch, "label": list(map(str, batch))}

    async with ap.requests().batch(8).map(model).unbatch().serve() as service:
        for count in first, 8, 8:
            expected = [{"y": n, "label": str(n)} for n in range(count)]
            assert await service.many(range(count)) == expected
    assert sizes == calls and not caplog.text


Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize("batch", ["batch", "padded_batch"])
@pytest.mark.parametrize(
    "inputs",
    [
        [np.ones(2, np.uint8), np.ones(2, np.float32)],
        [1, 1.5, True, 2**63],
        [[1, 2], [1.5, 2]],
        [{"x": np.int8(1)}, {"x": 1}],
        [Pair(1, 2), {"x": 1, "y": 2}],
    ],
)
async def test_a_callers_types_do_not_depend_on_who_shares_the_batch(batch, inputs):
    async with getattr(ap.requests(), batch)(8).unbatch().serve() as service:
        alone = [await service(x) for x in inputs]
        assert repr(await outcomes(service, inputs)) == repr(alone)


@pytest.mark.parametrize("wrap", [lambda b: b, list, lambda b: {"rows": (b, list(b), b)}])
@pytest.mark.parametrize("library", ["numpy", "torch"])
async def test_a_result_holds_no_other_callers_row(library, wrap):
    convert = pytest.importorskip(library).asarray
    async with ap.requests().batch(8).map(lambda b: wrap(convert(b))).unbatch().serve() as service:
        mine, _ = await outcomes(service, [[1, 2], [0x7777, 0x7777]])
    for row in mine["rows"] if isinstance(mine, dict) else [mine]:
        assert plain(np.asarray(row)) == [1, 2]
        assert getattr(row, "base", None) is None
        assert b"ww\0\0\0\0\0\0" not in pickle.dumps(row)


@pytest.mark.parametrize("library", ["numpy", "torch"])
async def test_a_result_of_a_call_on_a_list_holds_no_other_callers_row(library):
    convert = pytest.importorskip(library).asarray
    async with ap.requests().map(convert, batch_size=8).serve() as service:
        for row in await service.many([[1, 2]] * 20 + [[0x7777, 0x7777]] * 20):
            assert getattr(row, "base", None) is None
            assert library == "numpy" or row.untyped_storage().nbytes() == 16
