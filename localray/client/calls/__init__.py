"""A call at its caller: its inputs, retries, timeout, generator items, lineage and history."""
