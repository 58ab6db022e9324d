"""Generators in torch, and the checkpoint that holds them. Shared by training and export."""
