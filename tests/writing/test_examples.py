"""The examples that write, and the benchmark, run as a user would run them."""

import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

from tests.writing.support import lines, parts

ROOT = Path(__file__).parents[2]


def command(name, *arguments):
    return [sys.executable, ROOT / "examples" / name, *map(str, arguments)]


def run(arguments):
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_downloading_names_each_image_that_it_leaves_out():
    pytest.importorskip("PIL")
    done = run(command("download_images.py"))
    assert done.stdout == "40 images in 1 shards\n" and done.stderr.count("left out") == 10


@pytest.mark.slow
def test_two_ranks_tokenize_each_document_once(tmp_path):
    assert run(command("tokenize_corpus.py")).stdout.startswith(f"{len(topics)} documents in ")
    texts = [f"{n} " * n for n in range(1, 99)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    for rank in 0, 1:
        places = tmp_path / "in.jsonl", tmp_path / "out"
        run(command("tokenize_corpus.py", *places, "--ranks=2", f"--rank={rank}"))
    tokens = np.concatenate([np.load(file) for file in parts(tmp_path / "out")])
    found = "".join(map(chr, tokens[tokens != 257].tolist())).split(chr(256))
    assert found == [*texts[::2], *texts[1::2], ""] and tokens.dtype == np.uint16


@pytest.mark.slow
def test_labelling_pays_for_no_row_twice():
    done = run(command("label_with_api.py"))
    assert done.stdout == "400 results for 400 rows, from 400 paid calls\n"


@pytest.mark.slow
def test_labelling_outlasts_a_429_and_a_sigterm(tmp_path):
    asked, is_first_to_pass = [], threading.Lock()

    class Api(BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
            asked.append(text)
            # By count, since any one row may be overtaken by all the others.
            if len(asked) >= 30 and first.returncode is None:
                if is_first_to_pass.acquire(blocking=False):
                    first.terminate()
                time.sleep(0.2)  # Or all rows could be done before the signal is handled.
            self.send_response(429 if text == "0005" and asked.count(text) == 1 else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(b'{"label": 1}')

        def log_message(self, *_):
            pass

    texts = [f"{n:04}" for n in range(300)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        arguments = command("label_with_api.py", tmp_path / "in.jsonl", tmp_path / "out", url)
        with subprocess.Popen(arguments) as first:
            pass
        assert first.returncode == -15 and 0 < len(lines(tmp_path / "out")) < 300
        run(arguments)
        server.shutdown()
    assert sorted(row["text"] for row in lines(tmp_path / "out")) == texts
    assert sorted(asked) == sorted([*texts, "0005"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_the_benchmark_checks_and_reports_each_case():
    cases = ["jsonl", "parquet-columns", "arrays"]
    small = ["--scale=0.002", "--repeat=1", "--only", *cases]
    table = run([sys.executable, "-m", "benchmarks.writing", *small]).stdout.splitlines()
    assert [line.split()[1] for line in table[2:]] == cases
    assert {line.count("|") for line in table} == {9}
