"""pdb and coverage.py across processes. Each has a side in workers, and one in the driver."""
