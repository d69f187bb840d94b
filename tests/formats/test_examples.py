import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name):
    environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    command = [sys.executable, EXAMPLES / name]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=110)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_tfrecord_example_sees_every_sample_and_learns():
    epochs = re.findall(r"(\d+) samples, accuracy ([\d.]+)", output_of("tfrecord_pipeline.py"))
    assert [samples for samples, _ in epochs] == ["1438"] * 5
    assert float(epochs[-1][1]) > 0.9


@pytest.mark.slow
def test_the_token_mix_example_resumes_exactly():
    output = output_of("token_mix.py")
    assert "40 batches of (8, 1024)" in output
    assert "the same next batch: True" in output
