"""Decisions about a gang of workers. Nothing here does I/O or reads a clock."""
