"""Estimates and their uncertainty, on plain arrays."""
