"""Text into token files: .npy arrays of rows of 1,024 tokens, ready for training.

    python examples/tokenize_corpus.py ["corpus/*.jsonl.zst" folder] [--ranks 4 --rank 0]

Each line of the corpus has a `text`. Start one process for each rank, on any machines that share
the folder, and start any of them again if it dies. With no arguments it takes Python's help topics.
"""

import argparse
import tempfile
from operator import itemgetter
from pydoc_data.topics import topics

import numpy as np

import asyncpipe as ap

EOS, PAD = 256, 257
LENGTH = 1024


def tokenize(texts: list[str]) -> list[np.ndarray]:
    """A token for each byte. A real tokenizer's `encode_batch` goes here."""
    return [np.frombuffer(text.encode(), np.uint8).astype(np.uint16) for text in texts]


def write_tokens(corpus: str, folder: str, ranks: int = 1, rank: int = 0) -> None:
    files = (
        ap.read_jsonl(corpus)
        .shard(ranks, rank)
        .map(itemgetter("text"))
        .map(tokenize, batch_size=256)
        .pack(LENGTH, eos=EOS, pad_value=PAD)
        .map(lambda row: row["tokens"].astype(np.uint16))
        .write(folder, "arrays")
    )
    arrays = [np.load(file, mmap_mode="r") for file in files]
    documents = sum(int((array == EOS).sum()) for array in arrays)
    print(f"{documents} documents in {sum(map(len, arrays))} rows of {LENGTH} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    options = parser.parse_args()
    if options.folder:
        write_tokens(options.corpus, options.folder, options.ranks, options.rank)
    elif options.corpus:
        parser.error("give the folder to write to, after the corpus")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            rows = ap.from_iterable([{"text": text} for text in topics.values()])
            rows.write(f"{scratch}/corpus", "jsonl", compression="zstd")
            write_tokens(f"{scratch}/corpus", f"{scratch}/tokens")
