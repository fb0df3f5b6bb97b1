"""Where Ray keeps `register_trainable`."""

from localray.tune.trainable.registry import register_trainable

__all__ = ["register_trainable"]
