"""All that makes a calling thread or a coroutine wait: `get`, `wait`, `await` and futures."""
