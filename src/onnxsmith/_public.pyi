"""The top-level names, as editors and type checkers see them."""
