"""A file's columns as arrays. A column is a NumPy or Arrow array, a list of cells, or a dict of columns."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paceline.data.layout import Tree
from paceline.data.table import Labels, label
from paceline.formats.packed import PREFIX, unpack

_WORDS = dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none"), np.nan)
_WORDS |= dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(("false", "f", "no", "n"), 0.0)
_BRACKETS, _THOUSANDS = str.maketrans("()", "[]"), r"[-+]?[1-9]\d{{0,2}}({}\d{{3}})+"


class Frame(NamedTuple):
    """Some rows of a file. A column is made when it is called, so that one which is not used cannot be wrong."""

    file: str
    format: str
    columns: Mapping[str, Callable[[], Any]]
    lines: np.ndarray  # Where each row is, counted from 1.
    unit: str = "row"
    described: Any = None  # The spaces and table that the file declares.
    decimal_commas: bool = False  # Whether any of its numbers has one.

    def place(self, row: int) -> str:
        return f"{self.file}, {self.unit} {self.lines[row]}"


class CellError(Exception):
    def __init__(self, row: Any, cause: str) -> None:
        self.row, self.cause = int(row), cause


def ready(columns: Mapping[str, Any]) -> dict[str, Callable[[], Any]]:
    return {name: lambda column=column: column for name, column in columns.items()}  # type: ignore[misc]


def numbers(column: Any, decimal_commas: bool = False) -> Tree:
    """NaN stands for an empty cell."""
    if isinstance(column, dict):
        return {key: numbers(part, decimal_commas) for key, part in column.items()}
    if isinstance(column, tuple):
        return tuple(numbers(part, decimal_commas) for part in column)
    if isinstance(column, pa.Array):
        with suppress(pa.ArrowException, ValueError):
            if not decimal_commas:
                return _from_arrow(column)
        column = column.to_pylist()
    with suppress(ValueError, OverflowError):
        if (array := np.asarray(column)).dtype.kind in "biuf":
            return array
    return _cell_by_cell(list(column), decimal_commas)


def labels(column: Any) -> Labels:
    try:
        array = column if isinstance(column, pa.Array) else pa.array(column)
        coded = pc.dictionary_encode(_plain(array), null_encoding="encode")
    except (pa.ArrowException, OverflowError):
        coded = pa.array([label(cell) for cell in _cells(column)], pa.string()).dictionary_encode()
    return Labels(list(map(label, coded.dictionary.to_pylist())), coded.indices.to_numpy().astype(np.int64))


def holds_text(column: Any) -> bool:
    """Whether most of its first cells are no numbers. A few that are not are mistakes, and are reported as such."""
    if isinstance(column, dict | tuple):
        return False
    if isinstance(column, pa.DictionaryArray):
        return True
    votes = 0
    for cell in _cells(column[:200]):
        if (
            isinstance(cell, str | bytes)
            and (text := label(cell)).lower() not in _WORDS
            and not text.startswith(PREFIX)
        ):
            votes += -1 if re.fullmatch(r"[\[(].*|[-+]?([\d.,' ]+(e[-+]?\d+)?%?|nan|inf\w*)", text, re.I | re.S) else 1
    return votes > 0


def _cells(column: Any) -> list[Any]:
    return column.to_pylist() if isinstance(column, pa.Array) else list(column)


def _plain(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.DictionaryArray):
        return array.dictionary_decode()
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _from_arrow(array: pa.Array) -> Tree:
    """The usual cases, quickly. It raises for any other."""
    kind = (array := _plain(array)).type
    if pa.types.is_struct(kind):
        return {field.name: numbers(part) for field, part in zip(kind, array.flatten(), strict=True)}
    if pa.types.is_nested(kind):
        if array.null_count or len(pc.unique(pc.list_value_length(array))) != 1:
            raise ValueError
        return (flat := _from_arrow(array.flatten()))[()].reshape(len(array), -1, *flat.shape[1:])
    if pa.types.is_temporal(kind):
        array = array.cast(pa.int64() if kind.bit_width == 64 else pa.int32())
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        array = array.cast(pa.float64())
    return (array.cast(pa.float64()) if array.null_count else array).to_numpy(zero_copy_only=False)


def _cell_by_cell(cells: list[Any], decimal_commas: bool) -> Tree:
    if decimal_commas:
        cells = _with_points(cells)
    values = []
    for row, cell in enumerate(cells):
        try:
            values.append(_value(cell))
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            packed = isinstance(cell, str) and cell.startswith(PREFIX)
            raise CellError(
                row, f"cannot be unpacked: {error}" if packed else f"is {cell!r:.60}, not a number"
            ) from None
    if first := next((value for value in values if isinstance(value, dict)), None):
        return {
            key: numbers([value.get(key) if isinstance(value, dict) else None for value in values]) for key in first
        }
    empty = [np.shape(value) == () and value != value for value in values]
    shape = np.shape(values[empty.index(False)]) if not all(empty) else ()
    for row, value in enumerate(values):
        if not empty[row] and np.shape(value) != shape:
            raise CellError(row, f"has the shape {np.shape(value)}, where earlier ones have {shape}")
    return np.array([np.full(shape, np.nan) if gone else value for value, gone in zip(values, empty, strict=True)])


def _value(cell: Any) -> Any:
    if isinstance(cell, str):
        if (text := cell.strip()).startswith(PREFIX):
            cell = unpack(text)
        elif text[:1] == "[" or (text[:1] == "(" and "," in text):  # JSON, or as Python or NumPy prints it.
            cell = json.loads(
                re.sub(r"(?<=[\w\]])\s+(?=[-\w\[])", ",", re.sub(r"(?<=\d)\.(?!\d)", "", text.translate(_BRACKETS)))
            )
        else:
            return (
                _WORDS[text.lower()]
                if text.lower() in _WORDS
                else float(text.replace("_", "?").replace("\N{MINUS SIGN}", "-"))
            )
    if isinstance(cell, dict):
        return cell
    array = np.asarray(np.nan if cell is None else cell)
    return array[()] if array.dtype.kind in "biuf" else array.astype(np.float64)[()]


def _with_points(cells: list[Any]) -> list[Any]:
    """Where commas are decimal ones. 1,234 could be either, unless another cell of the column settles it."""
    found = [(row, cell.strip()) for row, cell in enumerate(cells) if isinstance(cell, str) and "[" not in cell]
    commas = [(row, text) for row, text in found if "," in text]
    for row, text in found:
        if "." in text and (commas or re.fullmatch(_THOUSANDS.format(r"\."), text)):
            raise CellError(row, f"is {text!r}, in a file that has decimal commas. Save it with no thousands marks")
    if commas and all(re.fullmatch(_THOUSANDS.format(","), text) for _, text in commas):
        row, text = commas[0]
        raise CellError(row, f"is {text!r}, whose comma may mark thousands or decimals. Save it with decimal points")
    return [cell.replace(",", ".") if isinstance(cell, str) and "[" not in cell else cell for cell in cells]
