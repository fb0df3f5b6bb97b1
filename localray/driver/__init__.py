"""Makes this process a driver: starts or finds a cluster, joins it, and leaves it. Internal."""
