"""The embeddings example under wrk, beside LitServe, mosec and FastAPI with `batched`.

    python -m benchmarks.embeddings

Each server runs alone on loopback, with one replica of the model, and shares the cores with wrk.
A request is one text of 4 to 120 words, most of them short, and asks for base64 as OpenAI's client
does. The real model is all-MiniLM-L6-v2. The free one computes next to nothing, so it shows what
the server itself costs. All servers use the same code to parse, tokenize, embed and reply.

The peers know no token budget, so their function sorts each batch into the example's buckets, as
an expert's would. With --plain-peers it pads the whole batch to its longest text instead.

Before the timing, each server must give the right vectors for concurrent requests. During it, every
reply must have status 200. The figures are medians of the passes.
"""
