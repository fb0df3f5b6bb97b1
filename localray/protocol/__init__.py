"""What processes say to each other: typed messages and their framing. Internal."""
