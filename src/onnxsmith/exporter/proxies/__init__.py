"""The tensors and numbers that the model is given while it is traced. They hold no data."""
