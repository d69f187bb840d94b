"""Each framework's example learns, and ends the same when it is resumed from a checkpoint."""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def run_example(name, arguments):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    sys.argv = [name, "saved", *arguments]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def result(launch, name, pattern, *arguments):
    folder = launch(run_example, 2, name=name, arguments=arguments)
    return float(re.search(pattern, (folder / "log-0").read_text())[1])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        pytest.param("accelerate_training.py", [], marks=needs("accelerate")),
        pytest.param("lightning_training.py", ["2"], marks=needs("lightning")),
    ],
)
def test_the_classifiers(launch, name, arguments):
    pattern = r"validated 75 samples: ([\d.]+)% right"
    first = result(launch, name, pattern, *arguments)
    assert result(launch, name, pattern, *arguments) == first > 85


@needs("transformers")
def test_the_language_model(launch, tmp_path):
    first = result(launch, "transformers_training.py", r"validation loss ([\d.]+)")
    shutil.rmtree(tmp_path / "job/saved/checkpoint-48")
    assert result(launch, "transformers_training.py", r"validation loss ([\d.]+)") == first < 1


def test_distributed_checkpoint(launch):
    for _ in range(2):
        assert result(launch, "distributed_checkpoint.py", r"finished after step (\d+)") == 96


@needs("jax")
def test_jax(tmp_path):
    command = [sys.executable, EXAMPLES / "jax_training.py", tmp_path]
    devices = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    first, second = (subprocess.check_output(command, env=devices, text=True) for _ in range(2))
    assert first == second
    assert float(re.search(r"validated 75 samples: ([\d.]+)% right", first)[1]) > 85
