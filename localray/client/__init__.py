"""What every driver and worker uses to submit calls and to hold, store and await objects. Internal.

Each part receives only what it uses, and imports only the parts before it:

    control ─▶ objects ─▶ calls ─▶ routes ─▶ waiting ─▶ submission ─▶ client

A client's state belongs to its reactor's thread. Calling threads, which an interrupt can stop
anywhere, only read it or hand the reactor a call. Each module says which thread runs what.
"""
