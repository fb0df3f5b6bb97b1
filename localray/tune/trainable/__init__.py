"""What runs in the process of a trial. Every trial imports this, so it stays light."""
