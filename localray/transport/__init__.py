"""How messages travel: sockets, the reactor, and finding and starting processes. Internal."""
