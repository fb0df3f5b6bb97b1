"""The controller, which compares what is wanted with what runs, and the actors that it uses."""
