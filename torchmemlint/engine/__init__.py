"""Runs the analysis over a project: selection, workers, cache, baseline and fixes."""
