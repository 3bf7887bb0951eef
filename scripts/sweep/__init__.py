"""Exports every architecture that transformers lists for a task, tiny and with random weights."""
