"""Grey and resize, for batches of NumPy or JAX arrays. Axes are counted in one image, without the batch's."""

from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium.spaces import Box

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601.


def height_axis(shape: tuple[int, ...]) -> int:
    """Height and width are the neighbouring axes whose shorter one is longest, or else the squarest pair."""
    pairs = [sorted(pair) for pair in pairwise(shape)]
    return max(range(len(pairs)), key=lambda axis: (pairs[axis][0], -pairs[axis][1]))


def shorter_side(shape: tuple[int, ...]) -> int:
    return min(shape[height_axis(shape) :][:2]) if len(shape) > 1 else 0


def looks_like_image(space: Any) -> bool:
    """Bytes from 0 to 255 on two or more axes, or floats from 0 to 1 or 255 on three or more."""
    if not (isinstance(space, Box) and len(space.shape) > 1 and (space.low == 0).all()):
        return False
    if space.dtype == np.uint8:
        return bool((space.high == 255).all())
    return len(space.shape) > 2 and any((space.high == top).all() for top in (1, 255))


def colour_axis(shape: tuple[int, ...]) -> int | None:
    height = height_axis(shape)
    beside = height + 2 if height + 2 < len(shape) else height - 1
    return beside if beside >= 0 and shape[beside] == 3 else None


def grey(images: Any, axis: int) -> Any:
    red, green, blue = (images[(slice(None),) * (axis + 1) + (channel,)] for channel in range(3))
    if images.dtype == np.uint8:  # In 256ths, which is several times quicker.
        return ((red * np.uint16(77) + green * np.uint16(150) + blue * np.uint16(29) + 128) >> 8).astype(np.uint8)
    return red * _LUMA[0] + green * _LUMA[1] + blue * _LUMA[2]


def resize(images: Any, axis: int, height: int, width: int) -> Any:
    """Each new pixel is the mean over the area that it covers, as with OpenCV's `INTER_AREA`."""
    xp, result = images.__array_namespace__(), images
    enlarging = height > images.shape[axis + 1] or width > images.shape[axis + 2]
    for along, size in ((axis + 1, height), (axis + 2, width)):
        (index, weight), *others = _taps(images.shape[along], size, enlarging)
        shape = (-1,) + (1,) * (images.ndim - along - 1)
        total = xp.take(result, index, axis=along) * weight.reshape(shape)
        for index, weight in others:
            total += xp.take(result, index, axis=along) * weight.reshape(shape)
        result = total
    return (result + np.float32(0.5)).astype(np.uint8) if images.dtype == np.uint8 else result


@cache
def _taps(old: int, new: int, enlarging: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """The first old pixel under each new one and its share, then the second, and so on."""
    scale, pixel = old / new, np.arange(new)
    first = np.floor(pixel * (1 / (new / old))).astype(np.int32)
    if enlarging:  # OpenCV then blends two pixels along both axes, even one that shrinks.
        second = np.maximum(pixel + 1 - (first + 1) * (new / old), 0).astype(np.float32) % 1
        shares = [1 - second, second]
    else:
        edges = [np.clip((first + tap) / scale - pixel, 0, 1) for tap in range(int(scale) + 3)]
        shares = list(np.diff(edges, axis=0))
    taps = [(np.minimum(first + tap, old - 1), share.astype(np.float32)) for tap, share in enumerate(shares)]
    return [(index, share) for index, share in taps if share.max() > 1e-6]
