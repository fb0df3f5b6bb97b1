"""What stands in for the modules of the same names when the engine is Ray."""
