"""Random streams. Each derives from (seed, purpose, numbers), so that neighbouring seeds and copies share none."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, *numbers: int) -> int:
    """64 random bits."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *numbers))
    return int(sequence.generate_state(1, np.uint64)[0])


def streams(seed: int, purpose: str, numbers: tuple[int, ...], copies: int, first: int = 0) -> list[int]:
    return [stream(seed, purpose, *numbers, copy) for copy in range(first, first + copies)]
