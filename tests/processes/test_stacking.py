"""A batch that follows a process map is stacked where the workers leave its rows."""

import time

import numpy as np
import pytest

import asyncpipe as ap
from tests.support import until_error


def sample(i):
    return {"x": np.full((100, 200), i, np.float32), "label": i}


def check(batch):
    assert batch["x"].flags.writeable and batch["x"].flags.c_contiguous
    assert (batch["x"] == batch["label"][:, None, None]).all()
    return batch["label"].tolist()


def test_kept_batches_are_right_and_most_are_never_copied():
    batches = list(ap.range(1003).map(sample, executor="process", concurrency=2).batch(8))
    assert [i for batch in batches for i in check(batch)] == list(range(1003))
    # The memory that workers share is lent as bytes; a copy would be backed by floats.
    assert (
        sum(batch["x"].base is not None and batch["x"].base.dtype == np.uint8 for batch in batches)
        > 10
    )


@pytest.mark.parametrize("mishap", ["slow", "error", "type"])
def test_an_odd_element_in_the_midst_of_a_batch(mishap):
    def odd(i):
        if i == 403:
            time.sleep(0.6 if mishap == "slow" else 0)
            return {"x": np.full((100, 200), i / (mishap != "error")), "label": i}
        return sample(i)

    pipe = ap.range(500).map(odd, executor="process", concurrency=2).batch(8).map(check)
    labels = until_error(pipe, ZeroDivisionError)[0] if mishap == "error" else list(pipe)
    assert [i for batch in labels for i in batch] == list(range(403 if mishap == "error" else 500))
