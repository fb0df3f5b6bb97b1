"""The one protocol: typed messages, their framing, and the reactor that carries them. Internal."""
