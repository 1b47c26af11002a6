"""What `eyepost doctor` checks."""
