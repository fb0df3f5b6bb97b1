"""Runs trials, from the driver."""
