"""Hashing, sorting, grouping and joining within one process, as calls into Arrow and NumPy."""
