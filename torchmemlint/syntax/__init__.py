"""Text to a compact tree: an outline of every file, and libcst for the parts that are needed."""
