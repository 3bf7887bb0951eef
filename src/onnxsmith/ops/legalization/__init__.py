"""Casting around the element types that an operator or its kernel lacks."""
