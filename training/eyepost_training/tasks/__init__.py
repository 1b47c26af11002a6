"""Training tasks: the batches, loss and validation metrics of each kind of network."""
