"""Functions that torch's Python binding would specialize, reject or answer wrongly."""
