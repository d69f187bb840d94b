"""The command for a machine with a GPU, as far as it can run without one."""

import io
import json
import subprocess
import sys

import pytest

from benchmarks import corpus, drawn_photos, gpu, hardware, isolate, report, targets
from benchmarks.harness import FOR
from benchmarks.rows import jpeg


def test_the_figures_come_as_markdown(tmp_path):
    results = [
        isolate.Result(FOR, "ours", 1, "ok", samples={"items/s": [9000, 12000, 10000]}),
        isolate.Result("tuned", "peer", 1, "ok", samples={"items/s": [5000]}),
        isolate.Result("usual", "peer", 1, "skipped"),
    ]
    path = tmp_path / "row.json"
    report.save(path, [(gpu.photos, results, targets.verdicts(gpu.photos, results))])
    assert hardware.table(json.loads(path.read_text())["rows"][0])[2:] == [
        "| asyncpipe, for | 10k | 9k to 12k |",
        "| tuned | 5k | 5k to 5k |",
        "| usual | skipped | |",
        "",
        "- asyncpipe, for / tuned = 2; target >= 2.5: missed",
    ]


def test_a_part_that_hangs_is_stopped():
    hanging = ["timeit", "import time; time.sleep(100)"]
    assert hardware.run_module(hanging, 1) == "stopped after 1 seconds"


def test_only_the_peers_need_pytorch():
    for row in gpu.arrays, gpu.photos, gpu.steps:
        for contender in row.contenders.values():
            assert ("torch" in contender.needs) == (contender.role == "peer")


def test_another_package_of_nvidia_is_not_taken_for_nvimagecodec(tmp_path, monkeypatch):
    (tmp_path / "nvidia" / "cublas").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for name in [name for name in sys.modules if name.partition(".")[0] == "nvidia"]:
        monkeypatch.delitem(sys.modules, name)
    assert "nvidia.nvimgcodec" in gpu.photos.contenders[FOR].needs.split()
    try:
        assert isolate.is_installed("nvidia") and not isolate.is_installed("nvidia.nvimgcodec")
    finally:
        sys.modules.pop("nvidia", None)


def test_a_drawn_photo_is_as_large_as_a_real_one_and_shows_a_cheap_resize(tmp_path):
    from PIL import Image

    data = drawn_photos.draw(0)
    assert 70_000 < len(data) < 90_000
    (tmp_path / "0.jpg").write_bytes(data)
    expected = corpus.pixel_marks([corpus.decode_with_pillow(tmp_path / "0.jpg")])
    cheap = Image.open(io.BytesIO(data)).resize(corpus.IMAGE_SIZE, Image.Resampling.NEAREST)
    assert jpeg.like_pillow(corpus.pixel_marks([jpeg.decode_fast(tmp_path / "0.jpg")]), expected)
    assert not jpeg.like_pillow(corpus.pixel_marks([cheap]), expected)


@pytest.mark.slow
def test_the_hardware_tests_and_rows_load_without_the_test_extras():
    absent = ["hypothesis", "psutil", "pytest_asyncio", "sklearn", "torch"]
    program = f"""
import os, sys
sys.modules.update(dict.fromkeys({absent}))
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
import benchmarks.__main__, benchmarks.hardware, pytest
benchmarks.__main__.find("gpu", benchmarks.rows.MODULES)
sys.exit(pytest.main(["-m", "gpu", "--collect-only", "-p", "no:cacheprovider"]))
"""
    subprocess.run([sys.executable, "-c", program], cwd=isolate.CHECKOUT, check=True)
