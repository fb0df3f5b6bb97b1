"""One live, read-only page about a cluster. It asks control only while a browser is asking it."""
