"""How long to wait before another attempt."""

import random

# A generator of its own, so that a retry neither moves nor follows the user's seeded one.
_jitter = random.SystemRandom()


def backoff(failures: int, first: float, longest: float) -> float:
    """Seconds to wait after this many failures: doubling from `first`, less up to half at random.

    The random part keeps callers that failed together from coming back together.
    """
    return min(longest, first * 2.0 ** min(failures - 1, 20)) * _jitter.uniform(0.5, 1.0)
