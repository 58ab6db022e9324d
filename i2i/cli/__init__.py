"""Thin commands. Heavy imports wait until a command needs them."""
