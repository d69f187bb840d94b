"""The benchmarks' checks must be able to fail, and their server must act like an object store."""

import shutil
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest

from benchmarks import isolate, nginx
from benchmarks.harness import ASYNC_FOR, FOR, Row, shuffled
from benchmarks.isolate import Result
from benchmarks.measure import WrongOutput
from benchmarks.targets import over_limit, times_best, verdicts

counting = Row("counting", "", size=5, expected=np.arange)
counting.peer("right")(range)
counting.peer("wrong")(lambda n: range(1, n + 1))
counting.peer("uninstalled", needs="numpy no_such_package")(range)
counting.peer("part uninstalled", needs="numpy.no_such_part no_such_package.part")(range)


def measured(build, **options):
    row = Row("row", "", size=5, expected=np.arange, **options)
    row.peer("peer")(build)
    return row.measure(row, row.contenders["peer"], 5, 2)


@pytest.mark.parametrize("output", [[], [0, 1, 2, 3], [0, 1, 2, 3, 3], [1, 0, 2, 3, 4], range(6)])
def test_lost_doubled_or_reordered_items_are_refused(output):
    with pytest.raises(WrongOutput):
        measured(lambda n: output)


def test_a_shuffle_must_shuffle():
    assert len(measured(lambda n: [1, 0, 2, 4, 3], agree=shuffled)["items/s"]) == 2
    with pytest.raises(WrongOutput):
        measured(range, agree=shuffled)


def test_a_loader_that_is_spent_after_its_checked_pass_is_refused():
    with pytest.raises(WrongOutput, match="5 outputs and another 0"):
        measured(lambda n: iter(range(n)))


@pytest.mark.parametrize(
    ("name", "status", "detail"),
    [
        ("right", "ok", ""),
        ("wrong", "failed", "WrongOutput"),
        ("uninstalled", "absent", "no_such"),
        ("part uninstalled", "absent", "numpy.no_such_part, no_such_package.part"),
    ],
)
def test_every_contender_is_accounted_for(name, status, detail):
    [result] = isolate.run(__name__, counting, [(counting.contenders[name], 5)], 1)
    assert result.status == status
    assert detail in result.detail


def outcomes(target, unit, *figures):
    results = [
        Result(name, role, 1, "ok" if value else "absent", samples={unit: [value]})
        for name, role, value in figures
    ]
    return [verdict.outcome for verdict in verdicts(Row("", "", 1, targets=[target]), results)]


def test_both_loops_are_judged_against_the_fastest_peer_and_each_other():
    figures = [(ASYNC_FOR, "ours", 10), (FOR, "ours", 8), ("a", "peer", 1), ("b", "peer", 5)]
    assert outcomes(times_best(2), "items/s", *figures) == ["met", "missed", "missed"]
    absent = ("c", "peer", None)
    assert outcomes(times_best(2), "items/s", *figures, absent) == ["open", "missed", "missed"]


def test_times_are_judged_by_their_margin():
    figures = [("a", "ours", 1.2), ("b", "ours", 1.4), ("model", "limit", 1)]
    assert outcomes(over_limit(0.3), "ms", *figures) == ["met", "missed"]


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx with the echo module")
@pytest.mark.parametrize("capped", [False, True])
def test_ranges_and_versions_work_behind_the_delay(tmp_path, capped):
    path = tmp_path / "part" / "file"
    path.parent.mkdir()
    path.write_bytes(b"0123456789")

    def get(headers):
        request = Request(nginx.url(path, capped=capped), headers=headers)
        try:
            response = build_opener(ProxyHandler({})).open(request, timeout=30)
        except HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read(), response.headers["ETag"]

    with nginx.serving(tmp_path):
        status, body, etag = get({})
        assert (status, body) == (200, b"0123456789")
        assert get({"Range": "bytes=2-4", "If-Match": etag}) == (206, b"234", etag)
        assert get({"Range": "bytes=2-4", "If-Match": '"other"'})[0] == 412
