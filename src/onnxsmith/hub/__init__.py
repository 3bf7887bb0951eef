"""Exporting Hugging Face models from a model id or a folder."""
