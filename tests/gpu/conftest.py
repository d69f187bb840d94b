"""A test that takes `gpu` runs twice: on the simulation, and on a real GPU if there is one."""

import ctypes
import functools
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from asyncpipe.cuda import idle
from asyncpipe.cuda.codec import has_codec
from tests.gpu import simulated

SHIM = """
#include <algorithm>
#include <math.h>
#define __device__
#define __global__
using std::max;
using std::min;
static thread_local struct { unsigned x; } blockIdx, blockDim, threadIdx;
typedef void Kernel(void*, void*, void*, int, int, int);
extern "C" void launch(
    Kernel* kernel, int grid, int block, void* a, void* b, void* c, int d, int e, int f
) {
    blockDim.x = block;
    for (blockIdx.x = 0; blockIdx.x < grid; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x) kernel(a, b, c, d, e, f);
}
"""
SPIN = """
extern "C" __global__ void spin(long long cycles) {
    for (const long long end = clock64() + cycles; clock64() < end;) {}
}
"""


@pytest.fixture(scope="session")
def compile_for_cpu(tmp_path_factory):
    @functools.cache
    def build(source):
        library = tmp_path_factory.mktemp("kernel") / "kernel.so"
        command = ["g++", "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=SHIM + source, text=True, check=True)
        return ctypes.CDLL(str(library))

    return build


@pytest.fixture(autouse=True)
def nothing_is_kept_for_the_next_test():
    yield
    idle.release()


@pytest.fixture
def simulation(monkeypatch, compile_for_cpu):
    cupy = simulated.make_cupy(compile_for_cpu)
    codec = simulated.make_nvimgcodec(cupy)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", codec)
    # PyTorch, if another test has loaded it, must not be handed a simulated stream.
    if torch := sys.modules.get("torch"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def with_torch():
        torch = pytest.importorskip("torch")
        for name, stand_in in simulated.make_torch_cuda(cupy).items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        return torch

    def with_kernels():
        if not shutil.which("g++"):
            pytest.skip("needs g++ to run the kernel on the CPU")

    return SimpleNamespace(
        cupy=cupy,
        codec=codec,
        with_torch=with_torch,
        with_kernels=with_kernels,
        keep_busy=lambda: None,  # Its streams lag as far as they can already.
        real=False,
    )


@pytest.fixture
def hardware():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("needs a GPU")

    def with_torch():
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("needs PyTorch with CUDA")
        return torch

    return SimpleNamespace(
        cupy=cupy,
        with_torch=with_torch,
        with_kernels=lambda: has_codec() or pytest.skip("needs nvImageCodec"),
        keep_busy=functools.partial(cupy.RawKernel(SPIN, "spin"), (1,), (1,), (np.int64(2e7),)),
        real=True,
    )


@pytest.fixture(params=["simulation", pytest.param("hardware", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def driver(hardware):
    """For what no stand-in beneath CuPy can do: a child process, or the driver's own records."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        pytest.skip("no CUDA driver")
