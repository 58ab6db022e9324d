"""Scoring translations against real images."""
