"""What remote functions and actors share: their options and signatures. Internal."""
