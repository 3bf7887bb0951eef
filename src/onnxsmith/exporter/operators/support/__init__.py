"""What lowerings of every family are built from."""
