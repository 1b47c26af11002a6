"""Labelled datasets: label files, quality labels, grouping and cross-validation folds."""
