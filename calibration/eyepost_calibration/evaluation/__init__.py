"""Metrics of results against labels, and their text and HTML reports."""
