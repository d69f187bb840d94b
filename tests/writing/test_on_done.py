"""A message is acknowledged once its part is committed, and not before."""

import pytest

import asyncpipe as ap
from tests.writing.support import failing_at, lines


@pytest.mark.parametrize("progress", [False, True])
async def test_a_broker_gets_back_only_what_was_not_written(tmp_path, progress):
    unacknowledged = list(range(30))

    async def messages():
        for message in unacknowledged.copy():
            yield message

    def acknowledge(message):
        assert message in lines(tmp_path)
        unacknowledged.remove(message)

    def write(bad):
        pipe = ap.from_iterable(messages(), on_done=acknowledge).map(failing_at(bad))
        return pipe.awrite(tmp_path, "jsonl", max_rows=7, max_seconds=60, progress=progress)

    with pytest.raises(ZeroDivisionError):
        await write(17)
    assert unacknowledged == list(range(17, 30))
    await write(None)
    assert (lines(tmp_path), unacknowledged) == (list(range(30)), [])
