"""Documents as text and as tokens, and a small byte-pair encoding learned from their words.

`tokenizers` applies merges but, from its version 1, cannot learn them, so that is done here.
Learning also tells each word's tokens, which gives marks that no tokenizer under test has made.
"""

import functools
import json
import sys
from collections import Counter
from itertools import chain, pairwise

import numpy as np

from benchmarks.marks import row_marks
from benchmarks.words import words

EOS = 0
ROW = 1024  # The tokens that one mark stands for.
_MERGES = 400
_SPECIFICATION = "bpe.json"


def learn(counts, merge_count):
    """The merges, commonest pair first, and the pieces that they cut each word into."""
    pieces, merges = {word: list(word) for word in counts}, []
    while len(merges) < merge_count:
        pairs = Counter()
        for word, count in counts.items():
            for pair in pairwise(pieces[word]):
                pairs[pair] += count
        if not pairs:
            break
        merges.append(max(pairs, key=pairs.get))
        pieces = {word: _merged(parts, merges[-1]) for word, parts in pieces.items()}
    return merges, pieces


def _merged(parts, pair):
    result = []
    for part in parts:
        if result and (result[-1], part) == pair:
            result[-1] += part
        else:
            result.append(part)
    return result


@functools.cache
def _encoding():
    """The tokenizer's vocabulary and merges, and the tokens of each word."""
    merges, pieces = learn(Counter(words()), _MERGES)
    names = dict.fromkeys(["<eos>", *sorted(set("".join(pieces))), *map("".join, merges)])
    vocabulary = {name: token for token, name in enumerate(names)}
    tokens = {word: [vocabulary[part] for part in parts] for word, parts in pieces.items()}
    return {"vocabulary": vocabulary, "merges": merges}, tokens


def tokenizer(folder):
    """The tokenizer for the files that `write_text` has put in a folder."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    saved = json.loads((folder / _SPECIFICATION).read_text())
    specification = Tokenizer(models.BPE(saved["vocabulary"], list(map(tuple, saved["merges"]))))
    specification.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # From tokenizers 1.0 on, that is only a description. transformers still needs an older one.
    return specification.compile() if hasattr(specification, "compile") else specification


def write_text(stem, ids):
    """Compressed JSONL with exactly one token for each id, counting an EOS after each document."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    specification, tokens_of = _encoding()
    rng, lines, tokens = np.random.default_rng(ids[0]), [], []
    while room := len(ids) - len(tokens):
        drawn = rng.choice(words(), rng.integers(50, 500)).tolist()
        if sum(len(tokens_of[word]) for word in drawn) >= room:
            drawn = ["a"] * (room - 1)  # One token each, so the file comes out exactly full.
        tokens += [*chain.from_iterable(map(tokens_of.get, drawn)), EOS]
        lines.append(json.dumps({"id": len(lines), "text": " ".join(drawn)}) + "\n")
    stem.with_suffix(".jsonl.zst").write_bytes(zstd.compress("".join(lines).encode()))
    stem.with_name(_SPECIFICATION).write_text(json.dumps(specification))
    return row_marks(np.reshape(tokens, (-1, ROW)))


def write_tokens(stem, ids):
    """A .npy file of random tokens: a document for each id, and an EOS after each."""
    rng = np.random.default_rng(ids[0])
    ends = rng.integers(20, 600, len(ids)).cumsum()
    tokens = rng.integers(1, 50_000, ends[-1], np.uint16)
    tokens[ends - 1] = EOS
    np.save(stem.with_suffix(".npy"), tokens)
    return ids
