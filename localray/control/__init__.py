"""The internal control process. It is made of state machines, and `server` does the I/O."""
