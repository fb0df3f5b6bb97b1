"""How code and its environment reach workers. `choice.py` is the place to start. Internal."""
