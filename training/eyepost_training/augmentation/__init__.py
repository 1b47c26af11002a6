"""Training-time augmentation: per image with OpenCV, and batched on the training device with torch."""
