"""A language model that generates for a batch of callers, and sends each its tokens as they come.

    pip install ".[torch,serve]"
    python examples/token_streaming.py
    curl -N http://127.0.0.1:8000/generate --json '{"prompt": "The sea was", "max_tokens": 30}'

The reply is server-sent events: `{"text": ...}` for each token, and then `[DONE]`. The model is
distilbert/distilgpt2 from Hugging Face, and it always takes the likeliest token.
"""

import argparse
import contextlib
import json

import torch
import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer

import asyncpipe as ap

MODEL = "distilbert/distilgpt2"
MOST_TOKENS = 512  # Of a prompt, and of a reply: the model has 1,024 positions.
DEADLINE_SECONDS = 120


class Generate(BaseModel):
    prompt: str = Field(min_length=1, max_length=20 * MOST_TOKENS)
    max_tokens: int = Field(32, ge=1, le=MOST_TOKENS)


class TooLong(ValueError):
    pass


class Model:
    def __init__(self):
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.tokenizer, self.end_of_text = tokenizer.backend_tokenizer, tokenizer.eos_token_id
        self.network = AutoModelForCausalLM.from_pretrained(MODEL).eval()

    def tokenize(self, request):
        ids = self.tokenizer.encode(request.prompt).ids
        if len(ids) > MOST_TOKENS:
            raise TooLong(f"the prompt has {len(ids)} tokens, and may have {MOST_TOKENS}")
        return {"ids": ids, "mask": [1] * len(ids), "max_tokens": request.max_tokens}

    @torch.inference_mode()
    def generate(self, batch):
        """Yields a token for each caller. The service closes it once all have ended or left."""
        ids, mask, cache = torch.as_tensor(batch["ids"]), torch.as_tensor(batch["mask"]), None
        for step in range(batch["max_tokens"].max()):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            output = self.network(
                ids,
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                logits_to_keep=1,
            )
            ids, cache = output.logits.argmax(-1), output.past_key_values
            mask = torch.cat([mask, torch.ones_like(ids)], dim=1)
            yield [
                ap.END if token == self.end_of_text or step >= most else token
                for token, most in zip(ids[:, 0].tolist(), batch["max_tokens"], strict=True)
            ]


class Events(StreamingResponse):
    """Closes its stream of tokens however the response ends, which ends the work on it."""

    def __init__(self, events, tokens):
        headers = {"Cache-Control": "no-cache"}
        super().__init__(events, media_type="text/event-stream", headers=headers)
        self.tokens = tokens

    async def __call__(self, scope, receive, send):
        async with contextlib.aclosing(self.tokens):
            await super().__call__(scope, receive, send)


def make_app():
    model = Model()
    service = (
        ap.requests()
        .map(model.tokenize)
        .padded_batch(16, side="left")
        .flat_map(model.generate)
        .unbatch()
        .serve(max_pending=256)
    )

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with service:
            yield

    app = FastAPI(lifespan=lifespan)

    async def events(token, tokens):
        decoder = DecodeStream()  # A character may be spread over several tokens.
        try:
            while token is not None:
                if text := decoder.step(model.tokenizer, token):
                    yield f"data: {json.dumps({'text': text})}\n\n"
                token = await anext(tokens, None)
        except (ap.PipelineError, TimeoutError) as error:
            yield f"event: error\ndata: {json.dumps({'message': str(error)})}\n\n"
        else:
            yield "data: [DONE]\n\n"

    @app.post("/generate")
    async def generate(request: Generate):
        tokens = service.stream(request, timeout=DEADLINE_SECONDS)
        try:  # Until the first token, a failure can still have a status of its own.
            first = await anext(tokens, None)
        except TooLong as error:
            raise HTTPException(400, str(error)) from None
        except (ap.Overloaded, TimeoutError):
            raise HTTPException(503, "too busy", headers={"Retry-After": "1"}) from None
        return Events(events(first, tokens), tokens)

    @app.get("/stats")
    async def stats():
        return service.stats().as_dict()

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    uvicorn.run(make_app(), host="127.0.0.1", port=port, access_log=False)
