"""The other modules of this package are made up on import. See `core/homes.py`."""
