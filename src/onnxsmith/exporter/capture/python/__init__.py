"""Python that could tell that it is traced, or that gives another answer on another call."""
