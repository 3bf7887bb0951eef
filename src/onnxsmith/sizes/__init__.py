"""Conditions and formulas on sizes, and the solver that decides them."""
