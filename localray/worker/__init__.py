"""Runs tasks and actor methods. Internal."""
