"""Runs the tests of public behaviour on both engines: `python -m tests.differential`."""
