"""Every change to a photo or a visit, and the state of the Now page."""
