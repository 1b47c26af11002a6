"""The daemon's loops, worker supervision and health monitoring."""
