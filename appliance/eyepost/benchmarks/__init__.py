"""What `eyepost bench` measures."""
