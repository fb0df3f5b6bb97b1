"""A key-value store that all jobs of a cluster share. Text is stored as UTF-8."""

from localray.driver.access import connected
from localray.driver.session import is_initialized
from localray.protocol.messages import KeyValueDelete, KeyValueGet, KeyValueList, KeyValuePut

__all__ = [
    "_internal_kv_del",
    "_internal_kv_exists",
    "_internal_kv_get",
    "_internal_kv_initialized",
    "_internal_kv_list",
    "_internal_kv_put",
]

_Text = str | bytes
_LARGEST = 512 * 2**20


def _internal_kv_initialized() -> bool:
    """Whether the store can be used, which is once `init` has run."""
    return is_initialized()


def _internal_kv_get(key: _Text, *, namespace: _Text | None = None) -> bytes | None:
    """The key's value, or None if it has none."""
    return connected().control.ask(KeyValueGet(_space(namespace), _bytes("key", key)))


def _internal_kv_exists(key: _Text, *, namespace: _Text | None = None) -> bool:
    """Whether the key has a value."""
    return _internal_kv_get(key, namespace=namespace) is not None


def _internal_kv_put(
    key: _Text, value: _Text, overwrite: bool = True, *, namespace: _Text | None = None
) -> bool:
    """Returns whether the key existed already."""
    space, data = _space(namespace), _bytes("value", value)
    request = KeyValuePut(space, _bytes("key", key), data, bool(overwrite))
    return bool(connected().control.ask(request))


def _internal_kv_del(
    key: _Text, *, del_by_prefix: bool = False, namespace: _Text | None = None
) -> int:
    """Returns the number of keys deleted."""
    request = KeyValueDelete(_space(namespace), _bytes("key", key), bool(del_by_prefix))
    return connected().control.ask(request)


def _internal_kv_list(prefix: _Text, *, namespace: _Text | None = None) -> list[bytes]:
    """The keys that start with `prefix`."""
    return connected().control.ask(KeyValueList(_space(namespace), _bytes("prefix", prefix)))


def _space(namespace: _Text | None) -> bytes:
    """Apart from those that the runtime itself uses."""
    return b"user:" + _bytes("namespace", namespace or b"")


def _bytes(name: str, value: object) -> bytes:
    if not isinstance(value, str | bytes):
        raise TypeError(f"{name} must be str or bytes, but got a {type(value).__name__}.")
    if len(value) > _LARGEST:
        raise ValueError(f"{name} has {len(value):,} bytes, above {_LARGEST:,}. Use put() for it.")
    return value.encode() if isinstance(value, str) else value
