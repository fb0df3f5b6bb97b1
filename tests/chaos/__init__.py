"""Real faults on a real cluster: `python -m tests.chaos --faults 500 --seed 1`."""
