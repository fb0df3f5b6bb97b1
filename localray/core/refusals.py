"""Errors for bad input that have two classes: the one that Ray raises, and the one that fits."""


class TypeOrValueError(TypeError, ValueError):
    """Either `except` catches it."""


class TypeOrAssertionError(TypeError, AssertionError):
    """Either `except` catches it."""


class ValueOrAssertionError(ValueError, AssertionError):
    """Either `except` catches it."""
