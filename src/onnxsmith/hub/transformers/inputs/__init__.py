"""The example inputs of each kind of data, and their dynamic axes."""
