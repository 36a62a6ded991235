"""Derivatives by hand, to compare with autodiff."""
