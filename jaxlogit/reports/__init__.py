"""Results as tables and words, in every format."""
