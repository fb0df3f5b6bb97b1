"""Where Ray keeps the registry of trainables."""

from localray.tune.trainable.registry import get_trainable_cls, register_env, register_trainable

__all__ = ["get_trainable_cls", "register_env", "register_trainable"]
