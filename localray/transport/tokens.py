"""The secret that admits a process to a cluster over TCP."""

import os
import stat

from localray.exceptions import AuthenticationError

VARIABLE = "LOCALRAY_TOKEN"
FILE_VARIABLE = "LOCALRAY_TOKEN_FILE"
TLS_VARIABLE = "LOCALRAY_TLS"

_SHORTEST, _LONGEST = 16, 1024


def path() -> str:
    return os.environ.get(FILE_VARIABLE) or os.path.expanduser("~/.localray/token")


def load() -> bytes:
    """This user's token, or b"" if there is none."""
    if text := os.environb.get(VARIABLE.encode()):
        return _checked(text, VARIABLE)
    try:
        with open(path(), "rb") as file:
            mode = os.fstat(file.fileno()).st_mode
            text = file.read(_LONGEST + 1)
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise AuthenticationError(f"The token cannot be read: {error}.") from None
    if stat.S_ISREG(mode) and mode & 0o077:
        raise AuthenticationError(
            f"Other users have access to the token in {path()}. Run `chmod 600 {path()}`."
        )
    return _checked(text, path())


def load_or_create() -> bytes:
    if token := load():
        return token
    draft = f"{path()}.{os.urandom(4).hex()}"
    try:
        os.makedirs(os.path.dirname(os.path.abspath(draft)), 0o700, exist_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(os.urandom(32).hex() + "\n")
        try:
            os.link(draft, path())  # A link appears whole, and never replaces another token.
        except FileExistsError:
            pass
        finally:
            os.unlink(draft)
    except OSError as error:
        raise AuthenticationError(
            f"A token cannot be saved in {path()}: {error.strerror}. Set {FILE_VARIABLE} to "
            f"another path, or {VARIABLE} to a long random text."
        ) from None
    return load()


def wants_tls() -> bool:
    """Only a clear word turns it off."""
    text = os.environ.get(TLS_VARIABLE, "")
    if (word := text.strip().lower()) not in ("", "1", "true", "0", "false"):
        raise ValueError(f"{TLS_VARIABLE} must be 1, or 0 to turn encryption off, not {text!r}.")
    return word not in ("0", "false")


def derive(token: bytes, purpose: str) -> bytes:
    """32 secret bytes for one purpose. They reveal neither the token nor another purpose's."""
    import hmac  # It loads OpenSSL, which most commands have no use for.

    if not token:
        raise ValueError("A cluster that listens on no network has no token to derive a key from.")
    return hmac.digest(token, b"localray key for " + purpose.encode(), "sha256")


def remedy() -> str:
    """What to tell a process whose token is missing or wrong."""
    if os.environ.get(VARIABLE):
        return f"Set {VARIABLE} to the head's token."
    return f"Copy the head's token to {path()} (mode 600), or set {VARIABLE} to it."


def _checked(text: bytes, source: str) -> bytes:
    token = text.removeprefix(b"\xef\xbb\xbf").strip()  # As an editor may have saved it.
    if not _SHORTEST <= len(token) <= _LONGEST:
        raise AuthenticationError(
            f"The token in {source} must have from {_SHORTEST} to {_LONGEST} characters. "
            "Copy the head's again, or remove it to have `localray start --head` make one."
        )
    return token
