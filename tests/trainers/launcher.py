"""Starts distributed jobs quickly: it imports the frameworks once, and forks each job's ranks.

It reads one job from each line of its input, and answers with the ranks' exit codes.
"""

import contextlib
import faulthandler
import importlib
import json
import os
import signal
import socket
import sys
import traceback

JOB_SECONDS = 90
PRELOADED = [
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "accelerate",
    "lightning",
    "asyncpipe.trainers",
    "transformers.trainer_seq2seq",
    "transformers.models.gpt2.modeling_gpt2",
]


def run_rank(job, rank, port):
    log = os.open(f"{job['folder']}/log-{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.dump_traceback_later(JOB_SECONDS, exit=True)
    if (ranks := job["ranks"]) > 1:  # As torchrun does.
        names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        names |= {"GROUP_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in names.items()})
        os.environ["TORCHELASTIC_RUN_ID"] = "test"
    os.chdir(job["folder"])
    getattr(sys.modules[job["module"]], job["function"])(**job["arguments"])
    distributed = sys.modules["torch.distributed"]
    if distributed.is_initialized():
        distributed.barrier()


def fork(job, rank, port):
    if pid := os.fork():
        return pid
    code = 0
    try:
        run_rank(job, rank, port)
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def run(job):
    importlib.import_module(job["module"])
    with socket.socket() as holder:  # Bound but not listening, it keeps the port for rank 0.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        ranks = {fork(job, rank, holder.getsockname()[1]): rank for rank in range(job["ranks"])}
        codes = [None] * len(ranks)
        while ranks:
            pid, status = os.wait()
            codes[ranks.pop(pid)] = os.waitstatus_to_exitcode(status)
            for other in ranks if status else ():
                os.kill(other, signal.SIGKILL)
    return codes


if __name__ == "__main__":
    for name in PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), flush=True)
