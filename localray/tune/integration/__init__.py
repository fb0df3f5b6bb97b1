"""Callbacks through which training libraries report to Tune."""
