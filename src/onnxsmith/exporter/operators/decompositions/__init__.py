"""Operators that are written with other torch operators."""
