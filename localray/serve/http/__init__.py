"""HTTP. uvicorn parses and writes all of it, and this package decides in which process.

A proxy accepts each connection, reads the head of a request, and chooses a replica. If that is on
the same host, the proxy *lends* it the socket with the bytes read so far, and the replica answers
the client itself. It may keep a connection whose requests are many and quick, so that the proxy is
on the path of few of them. The proxy holds its own copy of the socket throughout, so a connection
outlives any replica.

Where a socket cannot be lent, as with TLS, the proxy *relays* ASGI messages through actor calls.
"""
