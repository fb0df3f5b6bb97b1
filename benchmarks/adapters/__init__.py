"""Modules that stand in for `ray`, with as much of its API as their engine has an answer to."""
