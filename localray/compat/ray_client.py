"""`ray.util.client`, which libraries ask whether their driver has only a limited connection."""


class _Client:
    def is_connected(self) -> bool:
        """Never: a driver that has joined through `ray://` can do all that any other can."""
        return False


ray = _Client()
