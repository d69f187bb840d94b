"""An element weighs what dropping it would free."""

import collections
import mmap

import numpy as np
import pytest

from asyncpipe.core.memory import weigh, weigh_all

MB = 1 << 20


class Slotted:
    __slots__ = ("__data", "unset")

    def __init__(self, data):
        self.__data = data


class WithDictToo(Slotted):
    pass


def image():
    return np.zeros((1024, 1024), np.uint8)


def two_crops():
    whole = image()
    return {"left": whole[:8, :8], "right": [whole[8:16, :8]]}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Slotted(bytes(MB)),
        lambda: WithDictToo(image()),
        lambda: collections.deque(bytes(MB // 64) for _ in range(64)),
        lambda: {bytes([n]) * (MB // 64) for n in range(64)},
        lambda: np.array([bytes(MB), None], object)[:1].copy(),
        lambda: image()[:8, :8],
        lambda: (image()[0].reshape(32, 32).T, 7),
        lambda: Slotted(image()[:1]),
        lambda: np.frombuffer(bytes(MB), np.uint8)[:8],
        lambda: [np.zeros(MB // 16, np.uint8)[:1] for _ in range(16)],
        two_crops,
    ],
)
def test_a_megabyte_however_it_is_held(make):
    one, many = weigh(make()), weigh_all([make() for _ in range(20)])
    assert MB <= one < 1.1 * MB
    assert 20 * MB <= many < 22 * MB


def test_views_of_what_lives_anyway_weigh_only_themselves(tmp_path):
    table, reshaped, blob = image(), np.zeros(MB, np.uint8).reshape(1024, -1), bytes(MB)
    rows = list(image())
    elements = [
        table[3],
        reshaped[3],
        rows[3],
        np.frombuffer(blob, np.uint8)[:1024],
        np.memmap(tmp_path / "map", np.uint8, "w+", shape=(1024, 1024))[3],
        np.frombuffer(mmap.mmap(-1, MB), np.uint8)[:1024],
    ]
    assert max(map(weigh, elements)) < 2048
    assert MB <= weigh_all(rows) < 1.1 * MB


def test_tensors():
    torch = pytest.importorskip("torch")
    crops = [torch.zeros(1024, 1024, dtype=torch.uint8)[:8, :8] for _ in range(20)]
    assert weigh_all(crops) >= 20 * MB and weigh_all(crops) >= 20 * MB
    assert weigh(torch.from_numpy(image())[:8]) >= MB
    assert weigh_all(list(torch.zeros(1024, 1024, dtype=torch.uint8))) < 2.1 * MB
    table = torch.zeros(1024, 1024, dtype=torch.uint8)
    assert max([weigh(table[n]) for n in range(9)][1:]) < 2048
