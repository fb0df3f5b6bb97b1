"""What every driver and worker uses to submit calls and to hold, store and await objects. Internal.

A client's state belongs to its reactor's thread. Calling threads, which an interrupt can stop
anywhere, only read it or hand the reactor a call. Each module says which thread runs what.
"""
