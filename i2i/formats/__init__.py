"""Readers of the file formats that other tools define."""
