"""A node's object store: a shared-memory arena that spills to files. Internal."""
