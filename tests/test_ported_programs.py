"""Programs of the kind that people bring from other loaders, against what they did before."""

import asyncio
import io
import itertools
import random

import aiohttp
import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

import asyncpipe as ap
from tests.support import plain


def test_an_image_classifier_resumes_to_the_same_weights(tmp_path):
    torch = pytest.importorskip("torch")
    images = pytest.importorskip("PIL.Image")
    from asyncpipe.torch import Loader

    for n in range(24):
        images.new("RGB", (8 + n, 8), (n % 2 * 200, n, 0)).save(tmp_path / f"{n}.png")

    class Folder(torch.utils.data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, n):
            with images.open(tmp_path / f"{n}.png") as image:
                return torch.from_numpy(np.array(image.resize((2, 2)))).flatten() / 255, n % 2

    training, validation = torch.utils.data.random_split(Folder(), [18, 6], torch.Generator())

    def train(saved=None):
        """The final weights, and a checkpoint after each step and each epoch."""
        samples = ap.range(18).shuffle(seed=0).map(training.__getitem__, executor="thread")
        loader, weights, checkpoints = Loader(samples.batch(4)), torch.zeros(12, 2), []

        def save():
            torch.save((weights.detach(), loader.state_dict()), file := io.BytesIO())
            checkpoints.append(file.getvalue())

        if saved:
            weights, state = torch.load(io.BytesIO(saved))
            loader.load_state_dict(state)
        optimizer = torch.optim.SGD([weights.requires_grad_()], 0.5)
        for epoch in range(loader.epoch, 2):
            for x, y in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(x @ weights, y).backward()
                optimizer.step()
                save()
            loader.set_epoch(epoch + 1)
            save()
        return weights.tolist(), checkpoints

    weights, checkpoints = train()
    assert len(checkpoints) == 12
    for done in (2, 5, 6, 9):
        resumed, rest = train(checkpoints[done - 1])
        assert (resumed, len(rest)) == (weights, 12 - done)
    ours = Loader(ap.from_iterable(validation).batch(4))
    for batch, expected in zip(ours, torch.utils.data.DataLoader(validation, 4), strict=True):
        torch.testing.assert_close(list(batch), expected)


def test_a_text_pipeline_gives_each_sentence_once_an_epoch(tmp_path):
    rng, vocabulary = random.Random(0), {word: n for n, word in enumerate("abcdef", 1)}
    lines = [" ".join(rng.choices("abcdef", k=rng.randrange(9))) for _ in range(60)]
    for n in range(2):
        (tmp_path / f"{n}.txt").write_text("".join(f"{x}\n" for x in lines[20 * n : 20 * n + 20]))
    (tmp_path / "0.csv").write_text("text,label\n" + "".join(f"{x},1\n" for x in lines[40:]))

    def tokenize(text, label):
        return [vocabulary[word] for word in text.split()], label

    unlabelled = ap.list_files(tmp_path / "*.txt").interleave(ap.read_lines, 2)
    labelled = ap.read_csv(tmp_path / "*.csv", types={"label": int})
    examples = (
        ap.concatenate(unlabelled.map(lambda x: (x, 0)), labelled.map(lambda r: (*r.values(),)))
        .map(tokenize, unpack=True)
        .filter(lambda ids, label: ids, unpack=True)
        .cache(tmp_path / "cache")
    )
    in_turn = itertools.chain(*zip(lines[:20], lines[20:40], strict=True))
    expected = [tokenize(x, 0) for x in in_turn if x] + [tokenize(x, 1) for x in lines[40:] if x]
    assert list(examples) == expected

    batches = examples.shuffle(16, seed=0).bucket_by_length(lambda pair: len(pair[0]), [4], [8, 4])
    epochs = [plain(list(batches)) for _ in range(2)]
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        rows = [pair for batch in epoch for pair in zip(*batch, strict=True)]
        assert sorted((list(filter(None, ids)), label) for ids, label in rows) == sorted(expected)
        assert all(len({np.count_nonzero(row) < 4 for row in ids}) == 1 for ids, _ in epoch)


@pytest.mark.parametrize("interrupt_at", [None, 7])
async def test_a_crawler_visits_each_page_once_across_a_shutdown(interrupt_at):
    throttled, served = set(), []

    async def answer(request):
        user, page = job = int(request.query["user"]), int(request.query["page"])
        if user % 5 == 0 and job not in throttled:
            throttled.add(job)
            raise web.HTTPTooManyRequests
        if user == 13:
            raise web.HTTPNotFound
        served.append(job)
        friend = 2 * user + 1 + page
        return web.json_response([[friend, 0]] * (friend < 20) + [[user, 1]] * (page == 0))

    async def visit(user, page):
        async with session.get(server.make_url("/"), params={"user": user, "page": page}) as reply:
            return await reply.json()

    async def give_up(error, job):
        assert error.status == 404
        frontier.task_done()

    async def stop_when_done(run):
        await frontier.join()
        run.stop()

    app, frontier, handled = web.Application(), asyncio.Queue(), 0
    app.router.add_get("/", answer)
    frontier.put_nowait((0, 0))
    pages = ap.from_queue(frontier).map(
        visit, unpack=True, concurrency=4, retries=2, rate=500, on_error=give_up
    )
    async with Server(app) as server, aiohttp.ClientSession(raise_for_status=True) as session:
        for limit in (interrupt_at, None):
            async with pages.batch(4, timeout=0, collate=list).unbatch().iterate() as run:
                watcher = asyncio.create_task(stop_when_done(run))
                async for jobs in run:
                    for job in jobs:
                        frontier.put_nowait(job)
                    frontier.task_done()
                    if (handled := handled + 1) == limit:
                        run.stop()
                watcher.cancel()
            assert handled == len(served)
    assert throttled
    assert sorted(served) == [(user, page) for user in range(20) if user != 13 for page in (0, 1)]
