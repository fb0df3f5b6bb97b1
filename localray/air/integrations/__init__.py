"""Logs experiments to the services that track them."""
