"""Lanes: the pipelines and iterables that `flat_map` and `interleave` make of elements."""
