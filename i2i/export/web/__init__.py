"""Exporting a static site for the browser."""
