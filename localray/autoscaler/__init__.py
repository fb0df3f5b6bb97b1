"""What programs ask of Ray's autoscaler. localray records it, and adds no machines."""
