"""What the driver does during `fit`: it carries out the controller's decisions."""
