"""Gives a CSV column a type only if every cell in it is of that type, in one spelling that leaves no doubt."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from federation.errors import ConfigError
from federation.tables.files.csv_spellings import (
    DATE_FORMATS,
    ISO_DATE,
    ISO_TIME,
    UTC_OFFSET,
    Date,
    MisfitError,
    Number,
    Plain,
    Spelling,
    all_match,
)

_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", r"\N"])
"""Null in any column but one of text."""
_TEXT_TYPES = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()

# In order of preference. No number has a leading zero or plus, or more whole digits than its type keeps.
_NUMBERS = {
    pa.int64(): r"0|-?[1-9]\d*",
    pa.float64(): r"-?((0|[1-9]\d{0,14})(\.\d+)?|\.\d+|\d(\.\d+[eE][+-]?|[eE][+-])\d{1,3}|(?i:nan|inf|infinity))",
}
_TIMES = {
    pa.date32(): ISO_DATE,
    **{pa.timestamp(unit): f"{ISO_DATE}({ISO_TIME})?" for unit in ("us", "ns")},
    **{pa.timestamp(unit, "UTC"): ISO_DATE + ISO_TIME + UTC_OFFSET for unit in ("us", "ns")},
}
_PATTERNS = _NUMBERS | {pa.bool_(): "(?i:true|false)"} | _TIMES
_DIGITS_AND_MARKS = r"^[-+]?\d[\d.,/: -]*$"
_MAYBE_DATE = re.compile(r"\w+\W+\w+\W+\d")
_CODE_CHARS = 10
"""Grouped digits of one width, from this one up, are more likely an id or a phone number than an amount."""


class Conventions(NamedTuple):
    decimal: str | None = None
    date_format: str | None = None
    separator: str = ","


class Column(NamedTuple):
    type: pa.DataType
    spelling: Spelling | None = None
    """None for cells that were not recognised."""
    doubt: str | None = None
    """Why it stays text, and which option would settle it."""

    def convert(self, text: pa.Array, decimal: str | None) -> pa.Array:
        """Raises `ArrowException` or `MisfitError` where a cell does not fit."""
        if (self.type.value_type if pa.types.is_dictionary(self.type) else self.type) in _TEXT_TYPES:
            return text.cast(self.type)
        is_number = pa.types.is_floating(self.type) or pa.types.is_decimal(self.type)
        spelling = self.spelling or (Number(decimal) if decimal and is_number else Plain())
        return spelling.respell(_values(text)).cast(self.type)


class ColumnSurvey:
    """Narrows down one column's spellings and types as its cells go by."""

    def __init__(self, conventions: Conventions) -> None:
        self._conventions = conventions
        self._types: dict[Spelling, list[pa.DataType]] = {
            Plain(): [kind for kind in _PATTERNS if kind not in _NUMBERS],
            **{Number(point): list(_NUMBERS) for point in conventions.decimal or ".,"},
            **{Date(each): list(_TIMES) for each in [conventions.date_format] if each},
            **{Date(each): list(_TIMES) for each in DATE_FORMATS if not conventions.date_format},
        }
        self._respelled: set[Spelling] = set()
        self._differing: set[frozenset[Spelling]] = set()
        self._widths: set[int] = set()
        self._is_spoilt = False

    def see(self, text: pa.Array) -> None:
        if self._types and len(values := _values(text).drop_null()):
            if not self._widths:  # One cell rules out most.
                if not (self._conventions.date_format or _MAYBE_DATE.match(values[0].as_py())):
                    self._types = {each: kinds for each, kinds in self._types.items() if not isinstance(each, Date)}
                self._narrow(values[:1])
            were_dates = any(isinstance(each, Date) for each in self._types)
            self._narrow(values)
            if not self._types:
                share = pc.mean(pc.match_substring_regex(values, _DIGITS_AND_MARKS).cast(pa.int8())).as_py()
                self._is_spoilt = share > 0.5 and (were_dates or share < 1)
            self._widths.update(pc.min_max(pc.utf8_length(values)).as_py().values())

    def would_become_text(self, text: pa.Array) -> bool:
        values = _values(text).drop_null()
        return bool(self._widths and self._types and len(values) and not self._fitting(values))

    def settle_as_text(self) -> None:
        self._types, self._is_spoilt = {}, False

    def decimal_mark(self) -> str | None:
        """If its cells show one beyond doubt."""
        match list(self._types.items()):
            case [(Number(point), [kind])] if kind == pa.float64():
                return point
        return None

    def settle(self, marks: Collection[str] = ()) -> Column:
        """`marks` are the decimal marks that the other columns show."""
        if self._is_spoilt:
            doubt = "has numbers or dates, and also cells that are not like them; mend those, or set column_types="
            return Column(pa.string(), doubt=doubt)
        fitting = list(self._types) if self._widths else []
        if dates := [each for each in fitting if isinstance(each, Date)]:
            if self._conventions.date_format:
                fitting = [*dates]
            elif frozenset(dates) in self._differing or "%y" in dates[0].format:
                formats = " or ".join(f"date_format={each.format!r}" for each in dates)
                return Column(pa.string(), doubt=f"holds dates that can be read in more than one way; set {formats}")
        elif numbers := [each for each in fitting if isinstance(each, Number)]:
            if (number := self._number_among(numbers, marks)) is None:
                doubt = "has a mark that may or may not separate thousands; set decimal='.' or decimal=','"
                return Column(pa.string(), doubt=doubt)
            fitting = [number]
        return Column(self._types[fitting[0]][0], fitting[0]) if fitting else Column(pa.string())

    def _number_among(self, numbers: list[Number], marks: Collection[str]) -> Number | None:
        """None if it is in doubt. Where the decimal mark is a comma, spreadsheets separate cells by semicolons."""
        is_given, has_semicolons = bool(self._conventions.decimal), self._conventions.separator == ";"
        if frozenset(numbers) in self._differing:
            if len(marks) == 1 and (has_semicolons or "." in marks):
                return Number(*marks)
            return None if has_semicolons or marks or Number(".") in self._respelled else Number(".")
        is_grouped = numbers[0] in self._respelled and pa.int64() in self._types[numbers[0]]
        if is_given or not is_grouped or numbers == [Number(".")]:
            return numbers[0]
        # Addresses, ids and phone numbers have points or spaces in the same places.
        is_code = len(self._widths) == 1 and min(self._widths) >= _CODE_CHARS
        return numbers[0] if has_semicolons and "," in marks and not is_code else None

    def _narrow(self, values: pa.Array) -> None:
        fitting = self._fitting(values)
        self._types = {spelling: kinds for spelling, (_, kinds) in fitting.items()}
        self._respelled |= {spelling for spelling, (text, _) in fitting.items() if text is not values}
        for one, other in combinations(fitting, 2):
            if not fitting[one][0].equals(fitting[other][0]):
                self._differing.add(frozenset([one, other]))

    def _fitting(self, values: pa.Array) -> dict[Spelling, tuple[pa.Array, list[pa.DataType]]]:
        fitting, as_written = {}, dict[pa.DataType, bool]()
        for spelling, kinds in self._types.items():
            with suppress(MisfitError):
                text = spelling.respell(values)
                fits = as_written if text is values else {}
                fits |= {kind: _fits(text, kind) for kind in kinds if kind not in fits}
                if kept := [kind for kind in kinds if fits[kind]]:
                    fitting[spelling] = text, kept
        return fitting


def named_type(name: str, kind: pa.DataType | str) -> pa.DataType:
    try:
        return kind if isinstance(kind, pa.DataType) else pa.type_for_alias(kind)
    except (ValueError, TypeError, AttributeError):
        raise ConfigError(f"column_types[{name!r}] must be an Arrow type, or a name such as 'string'") from None


def _fits(text: pa.Array, kind: pa.DataType) -> bool:
    try:
        return all_match(text, _PATTERNS[kind]) and text.cast(kind) is not None
    except pa.ArrowInvalid:
        return False


def _values(text: pa.Array) -> pa.Array:
    """With no spaces around them, and null for those that are missing."""
    text = pc.utf8_trim_whitespace(text)
    # Not `if_else` on the text itself, which in pyarrow 21 garbles a sliced array.
    return text.filter(pc.if_else(pc.is_in(text, _MISSING), None, True), null_selection_behavior="emit_null")
