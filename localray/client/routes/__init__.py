"""How a ready call reaches the process that runs it, and how the reply comes back."""
