import asyncio
import json
import time

import pytest

import asyncpipe as ap
from tests.serving.test_service import Model, outcomes
from tests.support import until


def test_stats_work_before_the_start():
    stats = Model().service().stats()
    assert (stats.pending, stats.served, stats.batch_sizes, stats.latency["p99"]) == (0, 0, {}, 0)
    assert stats.latency_histogram.buckets[-1] == ("+Inf", 0)
    assert "Nothing has run" in repr(stats.pipeline)
    assert json.loads(json.dumps(stats.as_dict()))["queue_time_histogram"]["count"] == 0


async def test_queue_time_ends_when_the_model_begins_and_totals_outlast_a_restart():
    model = Model()
    service = model.service(size=1)
    async with service:
        model.go.clear()
        calls = outcomes(service, range(3))
        await until(lambda: model.batches)
        await asyncio.sleep(0.1)
        model.go.set()
        await calls
    latency, queued = service.stats().latency_histogram, service.stats().queue_time_histogram
    assert latency.count == queued.count == 3
    assert 0.2 <= queued.sum <= latency.sum - 0.1
    assert dict(latency.buckets)["0.05"] == 0
    async with service:
        await service(1)
    assert (service.stats().latency_histogram.count, service.stats().batch_sizes) == (4, {1: 4})


async def test_prometheus_takes_the_histograms_as_they_are():
    prometheus = pytest.importorskip("prometheus_client")
    from prometheus_client.core import HistogramMetricFamily

    class Collector:
        def collect(self):
            times = service.stats().latency_histogram
            yield HistogramMetricFamily("took", "", buckets=times.buckets, sum_value=times.sum)

    service, registry = Model().service(), prometheus.CollectorRegistry(auto_describe=True)
    registry.register(Collector())
    async with service:
        await outcomes(service, range(5))
    assert registry.get_sample_value("took_count") == 5
    assert registry.get_sample_value("took_bucket", {"le": "60.0"}) == 5


def slow(x):
    time.sleep(0.05)
    return x


def slow_steps(x):
    yield slow(x)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda p: p.map(abs).batch(4).map(slow).map(list).unbatch(), "map(slow)"),
        (lambda p: p.map(slow).batch(4).map(abs).unbatch(), "map(slow)"),
        (lambda p: p.batch(4).flat_map(slow_steps).unbatch().map(abs), "flat_map(slow_steps)"),
    ],
)
async def test_the_report_names_the_function_that_is_the_limit(build, name):
    async def read(x):
        return [y async for y in service.stream(x)]

    async with build(ap.requests()).serve() as service:
        await asyncio.gather(*map(read, range(8)))
        report = service.stats().pipeline
    assert report.bottleneck == name and name in report.advice
    assert (report.stages[0].elements, report.stages[-1].elements) == (8, 8)


async def test_the_report_says_when_a_service_has_room():
    async with ap.requests().map(abs).serve() as service:
        await service(1)
        await until(lambda: "has room" in service.stats().pipeline.advice)
