"""Plain data (numbers, text, arrays and the standard containers) to strict JSON and back."""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from paceline.errors import PacelineError

Arrays = dict[str, np.ndarray]

_TAG = "$type"
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class NotPlainError(PacelineError):
    """A value that only pickle could store."""


def encode(value: Any, arrays: Arrays | None = None) -> Any:
    """The JSON form of `value`. Its arrays are moved into `arrays`, or written out if that is None."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {_TAG: "float", "text": str(value)}
    if kind is list:
        return [encode(item, arrays) for item in value]
    if kind is dict and _TAG not in value and all(type(key) is str for key in value):
        return {key: encode(item, arrays) for key, item in value.items()}
    if kind in _COLLECTIONS.values():
        return {_TAG: kind.__name__, "items": encode(list(value), arrays)}
    if kind is deque:
        return {_TAG: "deque", "items": encode(list(value), arrays), "maxlen": value.maxlen}
    if kind in _MAPPINGS.values():
        return {_TAG: kind.__name__, "items": encode([list(pair) for pair in value.items()], arrays)}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {_TAG: "defaultdict", "items": encode(dict(value), arrays), "of": value.default_factory.__name__}
    if hasattr(value, "__array_namespace__") or isinstance(value, np.generic):
        return _encode_array(np.asarray(value), isinstance(value, np.generic), arrays)
    raise NotPlainError(f"a {kind.__name__} is not plain data (numbers, text, arrays, lists, tuples, sets, dicts)")


def is_plain(value: Any) -> bool:
    try:
        encode(value, {})
    except NotPlainError:
        return False
    return True


def require_plain(value: Any, name: str) -> Any:
    """`value`, if a checkpoint can hold it. `name` is what the error calls it."""
    try:
        encode(value, {})
    except NotPlainError as error:
        raise PacelineError(f"{name} cannot go in a checkpoint: {error}.") from None
    return value


def decode(stored: Any, arrays: Arrays | None = None) -> Any:
    if isinstance(stored, list):
        return [decode(item, arrays) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if (kind := stored.get(_TAG)) is None:
        return {key: decode(item, arrays) for key, item in stored.items()}
    if kind == "float":
        return float(stored["text"])
    items = decode(stored.get("items"), arrays)
    if kind == "array":
        dtype = descr_to_dtype(decode(stored["dtype"]))
        array = np.array(items, dtype) if arrays is None else arrays[stored["name"]].view(dtype)
        array = array.reshape(stored["shape"])
        return array[()] if stored["scalar"] else array
    if kind == "deque":
        return deque(items, stored["maxlen"])
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[stored["of"]], items)
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _COLLECTIONS[kind](items)


def _encode_array(array: np.ndarray, scalar: bool, arrays: Arrays | None) -> dict[str, Any]:
    if array.dtype.hasobject:
        raise NotPlainError("an array of Python objects is not plain data")
    stored = {_TAG: "array", "dtype": encode(dtype_to_descr(array.dtype)), "shape": list(array.shape), "scalar": scalar}
    if arrays is None:
        return stored | {"items": encode(array.tolist())}
    name = f"#{len(arrays)}"
    arrays[name] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)  # Bytes, so that any dtype will do.
    return stored | {"name": name}
