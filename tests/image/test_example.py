import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet_training.py"


@pytest.mark.parametrize("decode", ["batches", "each"])
@pytest.mark.slow
def test_the_resnet_learns_the_digits(decode):
    pytest.importorskip("torch")
    command = [sys.executable, EXAMPLE, "--decode", decode, "--epochs", "2"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert float(re.findall(r"accuracy ([\d.]+)", output)[-1]) > 0.8
