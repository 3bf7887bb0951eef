"""One module for each task. Each has a `TASK`, and is found by its file name."""
