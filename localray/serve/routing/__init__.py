"""How a request finds a replica. Each process that calls a deployment has a router for it."""
