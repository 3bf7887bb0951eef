"""Lowerings of torch.linalg."""
