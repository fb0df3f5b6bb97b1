"""The results of an experiment."""
