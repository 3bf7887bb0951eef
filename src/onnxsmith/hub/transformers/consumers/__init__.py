"""The files that other libraries read beside the graphs."""
