"""Compressed JSONL through a BPE tokenizer to packed batches. The rate counts tokens.

All contenders call the same tokenizer, and take each document's ids as a list or, in the variant,
as an array. The limit only does that, on texts that are already in memory.
"""

from functools import partial
from itertools import chain

import numpy as np

import asyncpipe as ap
from benchmarks import blocks, corpus, documents, peers
from benchmarks.documents import EOS, ROW
from benchmarks.harness import Row, named
from benchmarks.marks import row_marks
from benchmarks.targets import of_limit, times_best

BATCH = 8
TEXTS_AT_ONCE = 512
_PART = "documents"
_HUGGING_FACE = "datasets tokenizers"

paths = partial(corpus.files, _PART)


def as_list(encoding):
    return encoding.ids


def as_array(encoding):
    return np.from_dlpack(encoding.ids_dlpack)


def encoder(ids_of):
    """A function from texts to the ids of each."""
    tokenizer = documents.tokenizer(corpus.ROOT / _PART)
    return lambda texts: list(map(ids_of, tokenizer.encode_batch(texts)))


def end_to_end(encoded):
    """One array of the documents' ids, with an EOS after each."""
    pieces = chain.from_iterable((ids, [EOS]) for ids in encoded)
    if isinstance(encoded[0], list):
        return np.fromiter(chain.from_iterable(pieces), np.int64)
    return np.concatenate(list(pieces))


def packed(groups):
    return blocks.packed_batches(map(end_to_end, groups), EOS, ROW, BATCH)


def tokens_row(variant, ids_of):
    row = Row(
        **named("tokens", variant),
        about=f"JSONL.zst, a BPE tokenizer, pack({ROW}), batch({BATCH}), in tokens",
        size=96 * corpus.per_file(_PART),
        step=corpus.per_file(_PART),
        data=[_PART],
        marks=lambda batch: row_marks(batch["tokens"]),
        expected=lambda n: corpus.marks(_PART, n // ROW),
        targets=[of_limit(0.95), times_best()],
    )

    def of_records():
        encode = encoder(ids_of)
        return lambda records: encode([record["text"] for record in records])

    @row.ours(needs="tokenizers")
    def pipeline(n):
        encoded = ap.read_jsonl(paths(n)).map(of_records(), batch_size=TEXTS_AT_ONCE)
        return encoded.pack(ROW, eos=EOS).batch(BATCH)

    @row.aside("asyncpipe, batched by hand", needs="tokenizers")
    def by_hand(n):
        groups = ap.read_jsonl(paths(n)).batch(TEXTS_AT_ONCE, collate=list)
        return groups.flat_map(of_records()).pack(ROW, eos=EOS).batch(BATCH)

    @row.peer("Hugging Face", needs=_HUGGING_FACE, share=1 / 4)
    def usual(n):
        encode, records = encoder(ids_of), peers.hugging_face("json", paths(n))
        encoded = records.map(
            lambda batch: {"ids": encode(batch["text"])},
            batched=True,
            remove_columns=["id", "text"],
        )
        return lambda: packed(batch["ids"] for batch in encoded.iter(TEXTS_AT_ONCE))

    @row.peer("Hugging Face, Arrow batches", needs=_HUGGING_FACE)
    def tuned(n):
        encode, tables = encoder(ids_of), peers.hugging_face("json", paths(n)).with_format("arrow")

        def one_pass():
            pieces = blocks.read_ahead(tables.iter(TEXTS_AT_ONCE))
            return packed(encode(piece["text"].to_pylist()) for piece in pieces)

        return one_pass

    def file_marks(encoded):
        return row_marks(end_to_end(encoded).reshape(-1, ROW))

    @row.limit("the tokenizer alone", needs="tokenizers", marks=file_marks, best=True)
    def alone(n):
        files = [[record["text"] for record in ap.read_jsonl(path)] for path in paths(n)]
        return partial(map, encoder(ids_of), files)

    return row


row = tokens_row("", as_list)
VARIANTS = [tokens_row("arrays", as_array)]
