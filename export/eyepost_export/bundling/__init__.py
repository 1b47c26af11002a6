"""Assemble a bundle: graphs, self-test vectors, manifest and export report."""
