"""Language models that also read pictures or sounds."""
