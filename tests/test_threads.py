import threading

from asyncpipe.core import threads


def test_a_crowd_starts_even_if_the_system_refuses_at_first(monkeypatch):
    start, refusals = threads._start_thread, iter(range(3))

    def reluctant(target, *args):
        if threading.current_thread().daemon and next(refusals, None) is not None:
            raise RuntimeError("can't start new thread")
        start(target, *args)

    monkeypatch.setattr(threads, "_start_thread", reluctant)
    everyone = threading.Barrier(100, timeout=20)
    futures = [threads.POOL.submit(everyone.wait) for _ in range(100)]
    assert sorted(future.result() for future in futures) == list(range(100))
