"""The decision rules: pure functions from network outputs to a photo's result, and from results to an outcome."""
