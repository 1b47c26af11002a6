"""Image decoding, field-of-view cropping, preprocessing and overlays."""
