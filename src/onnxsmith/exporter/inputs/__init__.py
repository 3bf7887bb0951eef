"""What a model is called with: its signature, containers and dynamic shapes."""
