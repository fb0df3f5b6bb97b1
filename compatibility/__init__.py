"""What localray has of Ray, shown by introspection and by running other people's libraries."""
