"""How the rows of a Dataset reach a training loop: batches, prefetching and splits."""
