"""Shows the errors that a user can act on without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import click


@contextmanager
def brief_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # Whoever read the output has had enough, and click ends quietly.
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
