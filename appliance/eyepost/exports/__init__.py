"""Exports, backups and merging, with their archive format and USB drives."""
