"""Python's control flow and state, while a model is traced."""
