"""The exceptions that Tune and Train both raise."""


class TuneError(Exception):
    """An experiment cannot start or go on, or some of its trials failed."""


class ArgumentError(TypeError, ValueError):
    """An argument is of the wrong kind. Programs may catch it as either of its bases."""
