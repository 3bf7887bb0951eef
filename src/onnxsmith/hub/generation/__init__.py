"""Generating text with the graphs of an exported folder."""
