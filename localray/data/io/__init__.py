"""Reads and writes: `scan` plans a read and `reader` does it, `writing` runs a write."""
