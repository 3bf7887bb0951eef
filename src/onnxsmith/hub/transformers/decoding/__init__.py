"""Models that generate text: their graphs, their caches and the checks of both."""
