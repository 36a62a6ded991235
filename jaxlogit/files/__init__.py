"""Bytes to a table. No JAX."""
