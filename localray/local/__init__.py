"""`local_mode`: the usual control, daemon and workers, over the usual sockets, as threads.

Only what a process gives them is replaced: a current client, signals, and an end.
"""
