"""Loading a checkpoint as a PyTorch model."""
