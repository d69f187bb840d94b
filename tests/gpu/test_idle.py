import subprocess
import sys
from types import SimpleNamespace

import pytest

from asyncpipe.cuda import idle
from tests.gpu.test_prefetch import eventually


def test_what_is_taken_in_time_is_not_closed_and_the_rest_is(monkeypatch):
    closed = []
    older, newer = (SimpleNamespace(close=lambda n=n: closed.append(n)) for n in range(2))
    monkeypatch.setattr(idle, "IDLE_SECONDS", 1)
    idle.keep("key", older)
    idle.keep("key", newer)
    assert idle.take("another") is None and idle.take("key") is newer
    assert eventually(lambda: closed) == [0] and idle.take("key") is None


def output_of(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_at_exit_only_what_asks_for_it_is_closed():
    program = """
from types import SimpleNamespace
from asyncpipe.cuda import idle
idle.keep(0, SimpleNamespace(close=lambda: print("memory")))
idle.keep(1, SimpleNamespace(close=lambda: print("decoder")), close_at_exit=True)
"""
    assert output_of(program) == "decoder\n"


@pytest.mark.gpu
def test_a_program_ends_cleanly_with_buffers_and_decoders_kept(hardware, driver):
    hardware.with_kernels()
    for module in "PIL", "cv2", "simplejpeg":
        pytest.importorskip(module)
    program = """
import io, numpy as np, asyncpipe as ap
from PIL import Image
files = [io.BytesIO(), io.BytesIO()]
for progressive, file in enumerate(files):
    Image.new("RGB", (99, 99)).save(file, "JPEG", progressive=progressive)
images = ap.from_iterable(files).map(io.BytesIO.getvalue).batch(2).decode_images((8, 8))
print(*(batch.shape for batch in images))
for executor in "thread", "process":
    rows = ap.range(8).map(lambda i: np.full(1 << 16, i), executor=executor)
    print(len(list(rows.batch(4).prefetch(device="cuda"))))
"""
    assert output_of(program) == "(2, 8, 8, 3)\n2\n2\n"
