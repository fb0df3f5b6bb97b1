"""The methods under `Expr.str`, `Expr.dt`, `Expr.list` and `Expr.struct`."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import pyarrow.compute as pc

from localray.data.expressions import kernels

E = TypeVar("E", covariant=True)


class _Call(Protocol[E]):
    def __call__(self, name: str, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> E:
        """The expression for `kernel(column, *args, **kwargs)`, which is shown as `name`."""


class _Namespace(Generic[E]):
    def __init__(self, call: _Call[E]) -> None:
        self._call = call


def _text(function: str, doc: str) -> Any:
    """A method whose arguments are those of Arrow's `function`."""

    class Method:
        def __set_name__(self, owner: type, name: str) -> None:
            def method(self: _Namespace[E], *args: Any, **kwargs: Any) -> E:
                kernel = partial(kernels.on_text, function)
                return self._call(f"str.{name}", kernel, *args, **kwargs)

            method.__name__, method.__doc__ = name, doc
            setattr(owner, name, method)

    return Method()


class Strings(_Namespace[E]):
    """Methods of text. Further arguments, such as `ignore_case`, are those of Arrow's kernels."""

    len = _text("utf8_length", "The number of characters.")
    byte_len = _text("binary_length", "The number of bytes.")
    upper = _text("utf8_upper", "The text in upper case.")
    lower = _text("utf8_lower", "The text in lower case.")
    capitalize = _text("utf8_capitalize", "The text with only its first character in upper case.")
    title = _text("utf8_title", "The text with each word capitalized.")
    swapcase = _text("utf8_swapcase", "The text with upper and lower case exchanged.")
    reverse = _text("utf8_reverse", "The characters in reverse order.")
    is_alpha = _text("utf8_is_alpha", "Whether all characters are letters.")
    is_alnum = _text("utf8_is_alnum", "Whether all characters are letters or digits.")
    is_digit = _text("utf8_is_digit", "Whether all characters are digits.")
    is_decimal = _text("utf8_is_decimal", "Whether all characters are decimal digits.")
    is_numeric = _text("utf8_is_numeric", "Whether all characters are numerals.")
    is_space = _text("utf8_is_space", "Whether all characters are white space.")
    is_lower = _text("utf8_is_lower", "Whether the text is in lower case.")
    is_upper = _text("utf8_is_upper", "Whether the text is in upper case.")
    is_title = _text("utf8_is_title", "Whether each word is capitalized.")
    is_printable = _text("utf8_is_printable", "Whether all characters are printable.")
    is_ascii = _text("string_is_ascii", "Whether all characters are ASCII.")
    contains = _text("match_substring", "Whether `pattern` occurs in the text.")
    starts_with = _text("starts_with", "Whether the text starts with `pattern`.")
    ends_with = _text("ends_with", "Whether the text ends with `pattern`.")
    match = _text("match_like", "Whether the text matches `pattern`, as with SQL's LIKE.")
    match_regex = _text("match_substring_regex", "Whether the regular expression `pattern` occurs.")
    find = _text("find_substring", "Where `pattern` first occurs, or -1.")
    find_regex = _text("find_substring_regex", "Where the regular expression first occurs, or -1.")
    count = _text("count_substring", "How often `pattern` occurs.")
    count_regex = _text("count_substring_regex", "How often the regular expression occurs.")
    extract = _text("extract_regex", "A struct of the named groups of the regular expression.")
    replace = _text("replace_substring", "The text with `replacement` for each `pattern`.")
    replace_regex = _text("replace_substring_regex", "The text with each match replaced.")
    replace_slice = _text("utf8_replace_slice", "The text with `start` to `stop` replaced.")
    slice = _text("utf8_slice_codeunits", "The characters from `start` to `stop`.")
    split = _text("split_pattern", "The list of the parts between each `pattern`.")
    split_regex = _text("split_pattern_regex", "The list of the parts between the matches.")
    split_whitespace = _text("utf8_split_whitespace", "The list of the words.")
    center = _text("utf8_center", "The text with `padding` on both sides, up to `width`.")
    lpad = _text("utf8_lpad", "The text with `padding` before it, up to `width`.")
    rpad = _text("utf8_rpad", "The text with `padding` after it, up to `width`.")

    def repeat(self, n: int) -> E:
        """The text `n` times over."""
        return self._call("str.repeat", partial(kernels.on_text, "binary_repeat"), n)

    def pad(self, width: int, fillchar: str = " ", side: str = "right") -> E:
        """The text filled up to `width`, on the "left", the "right" or "both" sides."""
        methods = {"left": self.lpad, "right": self.rpad, "both": self.center}
        _check_choice("side", side, *methods)
        padded: E = methods[side](width, fillchar)
        return padded

    def strip(self, characters: str | None = None) -> E:
        """The text without white space, or these characters, at either end."""
        return self._strip("", characters)

    def lstrip(self, characters: str | None = None) -> E:
        """The text without white space, or these characters, at its start."""
        return self._strip("l", characters)

    def rstrip(self, characters: str | None = None) -> E:
        """The text without white space, or these characters, at its end."""
        return self._strip("r", characters)

    def _strip(self, side: str, characters: str | None) -> E:
        name, function = f"str.{side}strip", f"utf8_{side}trim"
        if characters is None:
            return self._call(name, partial(kernels.on_text, f"{function}_whitespace"))
        return self._call(name, partial(kernels.on_text, function), characters)


class Datetimes(_Namespace[E]):
    """Methods of dates and timestamps. A `unit` is one of Arrow's, such as "hour" or "month"."""

    def year(self) -> E:
        """The year."""
        return self._call("dt.year", pc.year)

    def month(self) -> E:
        """The month, from 1."""
        return self._call("dt.month", pc.month)

    def day(self) -> E:
        """The day of the month, from 1."""
        return self._call("dt.day", pc.day)

    def hour(self) -> E:
        """The hour."""
        return self._call("dt.hour", pc.hour)

    def minute(self) -> E:
        """The minute."""
        return self._call("dt.minute", pc.minute)

    def second(self) -> E:
        """The second."""
        return self._call("dt.second", pc.second)

    def strftime(self, fmt: str) -> E:
        """The time as text in the format `fmt`."""
        return self._call("dt.strftime", pc.strftime, format=fmt)

    def floor(self, unit: str) -> E:
        """The time rounded down to a whole `unit`."""
        return self._call("dt.floor", pc.floor_temporal, unit=unit)

    def ceil(self, unit: str) -> E:
        """The time rounded up to a whole `unit`."""
        return self._call("dt.ceil", pc.ceil_temporal, unit=unit)

    def round(self, unit: str) -> E:
        """The time rounded to the nearest `unit`."""
        return self._call("dt.round", pc.round_temporal, unit=unit)


class Lists(_Namespace[E]):
    """Methods of lists. `expr.list[0]` is `get`, and `expr.list[1:3]` is `slice`."""

    def len(self) -> E:
        """The number of elements."""
        return self._call("list.len", pc.list_value_length)

    def get(self, index: int) -> E:
        """The element at `index`, which every list must have."""
        return self._call("list.get", kernels.list_get, index)

    def slice(
        self, start: int | None = None, stop: int | None = None, step: int | None = None
    ) -> E:
        """The elements from `start` to `stop`."""
        return self._call("list.slice", pc.list_slice, start or 0, stop, step or 1)

    def sort(self, order: str = "ascending", null_placement: str = "at_end") -> E:
        """Each list with its elements in order."""
        _check_choice("order", order, "ascending", "descending")
        _check_choice("null_placement", null_placement, "at_start", "at_end")
        return self._call("list.sort", kernels.list_sort, order, null_placement)

    def flatten(self) -> E:
        """Each list of lists as one list."""
        return self._call("list.flatten", kernels.list_flatten)

    def __getitem__(self, key: int | builtins.slice) -> E:
        if isinstance(key, builtins.slice):
            return self.slice(key.start, key.stop, key.step)
        if not isinstance(key, int):
            raise TypeError(f"The index of a list must be an int or a slice, but got {key!r}.")
        return self.get(key)

    __iter__ = None  # Python would otherwise iterate through __getitem__, without an end.


class Structs(_Namespace[E]):
    """Methods of structs. `expr.struct["name"]` is `field`."""

    def field(self, field_name: str) -> E:
        """The field of this name."""
        return self._call("struct.field", pc.struct_field, [field_name])

    def field_by_index(self, index: int) -> E:
        """The field at this position."""
        return self._call("struct.field_by_index", pc.struct_field, [index])

    def __getitem__(self, key: str | int) -> E:
        return self.field(key) if isinstance(key, str) else self.field_by_index(key)

    __iter__ = None


def _check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but got {value!r}.")
