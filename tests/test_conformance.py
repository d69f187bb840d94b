"""The order and shapes that TensorFlow's tf.data gives."""

import json

import numpy as np
import pytest

import asyncpipe as ap
from tests.support import assert_resumes_everywhere, plain, rechunked


def pipelines(case):
    arguments = case["args"]
    lanes = [range(100 * i + 1, 100 * i + n + 1) for i, n in enumerate(case.get("lengths", ()))]
    arrays = ap.from_iterable([np.array(lane, np.int64) for lane in lanes])
    match case["op"]:
        case "interleave":
            for fn in (lambda r: rechunked(ap.range(r.start, r.stop)), list, iter):
                yield ap.from_iterable(lanes).interleave(fn, **arguments)
        case "window":
            yield rechunked(ap.range(case["n"])).window(**arguments)
        case "padded_batch":
            yield arrays.padded_batch(**arguments)
            yield ap.from_iterable(lanes).map(list).padded_batch(**arguments)
        case "bucket_by_length":
            yield arrays.bucket_by_length(len, **arguments)


@pytest.mark.parametrize("op", ["interleave", "window", "padded_batch", "bucket_by_length"])
def test_matches_tfdata(conformance, op):
    cases = [json.loads(line) for line in (conformance / "tfdata.jsonl").read_text().splitlines()]
    cases = [case for case in cases if case["op"] == op]
    assert cases
    for case in cases:
        for pipe in pipelines(case):
            assert plain(list(pipe)) == case["expected"], case
        assert_resumes_everywhere(lambda: next(pipelines(case)), every=3)  # noqa: B023
