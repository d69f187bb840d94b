"""The English words that all text in the corpus is drawn from, as often as in real prose."""

import functools

import numpy as np


@functools.cache
def words():
    from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine

    prose = " ".join(
        load().DESCR for load in (load_breast_cancer, load_digits, load_iris, load_wine)
    )
    return np.array([word for word in prose.split() if word.strip('.,"').isalpha()], dtype=object)
