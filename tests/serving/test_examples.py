"""The two model servers under uvicorn, against the same models called in the plainest way."""

import asyncio
import base64
import json

import httpx
import numpy as np
import pytest

from tests.test_examples import served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture
def load(monkeypatch):
    transformers, hub = pytest.importorskip("transformers"), pytest.importorskip("huggingface_hub")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def load(kind, name):
        if not hub.try_to_load_from_cache(name, "model.safetensors"):
            pytest.skip(f"download the model first: hf download {name}")
        return [
            getattr(transformers, each).from_pretrained(name, local_files_only=True)
            for each in ("AutoTokenizer", kind)
        ]

    return load


async def test_the_embeddings_server(load):
    tokenizer, model = load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    texts = ["a cat", "a [PAD] kitten", "Größe 猫", *(f"word {n} " * n for n in range(1, 120, 9))]
    encoded = [tokenizer(text, return_tensors="pt") for text in texts]
    means = np.array([model(**each).last_hidden_state[0].mean(0).tolist() for each in encoded])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    bad = [
        {"input": ["fine", "long " * 300]},
        {"input": []},
        {"input": ""},
        {"input": [1, 2]},
        {"input": "a", "dimensions": 5},
        {"input": "a", "model": "another"},
        {"input": "a" * (5 << 20)},
    ]
    good = [{"input": texts}, *({"input": text, "encoding_format": "base64"} for text in texts)]
    with served("embeddings_server.py", "--token-budget=256") as url:
        async with httpx.AsyncClient(base_url=url, timeout=100, trust_env=False) as client:
            posts = [client.post("/v1/embeddings", json=body) for body in bad + good]
            replies = await asyncio.gather(*posts)
            assert (await client.post("/v1/embeddings", content=b"\xff{")).status_code == 400
            assert (await client.get("/ready")).status_code == 200
            metrics = (await client.get("/metrics")).text
    assert [reply.status_code for reply in replies[: len(bad)]] == [400] * 5 + [404, 413]
    assert "302 tokens" in replies[0].json()["error"]["message"]
    together, *singly = [reply.json() for reply in replies[len(bad) :]]
    assert [row["index"] for row in together["data"]] == list(range(len(texts)))
    assert together["usage"]["total_tokens"] == sum(each["input_ids"].numel() for each in encoded)
    np.testing.assert_allclose([row["embedding"] for row in together["data"]], expected, atol=1e-5)
    packed = b"".join(base64.b64decode(reply["data"][0]["embedding"]) for reply in singly)
    np.testing.assert_allclose(np.frombuffer(packed, "<f4"), expected.ravel(), atol=1e-5)
    assert f"embeddings_queue_seconds_count {len(good)}.0" in metrics


async def test_token_streaming(load):
    tokenizer, model = load("AutoModelForCausalLM", "distilbert/distilgpt2")
    prompts = {"The sea was": 9, "Once upon a time, in a very small town,": 4, "Hello": 7, "1 2": 1}

    def alone(prompt):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=prompts[prompt], do_sample=False)
        return tokenizer.decode(ids[0, inputs["input_ids"].numel() :], skip_special_tokens=True)

    async def streamed(prompt):
        reply = await client.post(
            "/generate", json={"prompt": prompt, "max_tokens": prompts[prompt]}
        )
        *events, last = [event.removeprefix("data: ") for event in reply.text.split("\n\n")[:-1]]
        assert last == "[DONE]" and reply.headers["content-type"].startswith("text/event-stream")
        return "".join(json.loads(event)["text"] for event in events)

    with served("token_streaming.py") as url:
        async with httpx.AsyncClient(base_url=url, timeout=100, trust_env=False) as client:
            assert await asyncio.gather(*map(streamed, prompts)) == list(map(alone, prompts))
            assert (await client.post("/generate", json={"prompt": "a " * 600})).status_code == 400
            long = {"prompt": "The sea was", "max_tokens": 500}
            async with client.stream("POST", "/generate", json=long) as reply:
                await anext(reply.aiter_lines())
            async with asyncio.timeout(60):
                while (stats := (await client.get("/stats")).json())["pending"]:
                    await asyncio.sleep(0.05)
    assert (stats["served"], stats["failed"], stats["cancelled"]) == (4, 1, 1)
    assert max(map(int, stats["batch_sizes"])) > 1
