"""The objects that a process holds: who keeps them alive, their pickles and their stores."""
