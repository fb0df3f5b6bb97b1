"""`ray._private.runtime_env.context` and `ray._private.runtime_env.plugin`."""

from localray.runtime_env import RuntimeEnvContext, RuntimeEnvPlugin

__all__ = ["RuntimeEnvContext", "RuntimeEnvPlugin"]
