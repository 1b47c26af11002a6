"""Adapt a bundle to one site's camera and patients. This package does not import torch."""
