"""A node: its daemon, and the template that its workers are forked from. Internal."""
