"""Formulas, outcomes, weights and files, turned into checked numbers. No JAX."""
