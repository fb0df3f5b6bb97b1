"""What runs in a replica: the user's object, and the limit on its requests."""
