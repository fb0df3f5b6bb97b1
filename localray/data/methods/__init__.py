"""The methods of a Dataset, by subject. Each checks its arguments, and adds or runs one node."""
