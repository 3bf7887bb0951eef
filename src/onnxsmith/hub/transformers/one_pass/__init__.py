"""Models that are run once for each input, as one graph or several."""
