"""The `localray` command. Internal."""
