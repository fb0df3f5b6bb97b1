"""The private modules of Ray Tune that test suites use."""
