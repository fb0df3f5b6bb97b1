"""The control process. Only `server` does I/O: the rest are state machines. Internal."""
