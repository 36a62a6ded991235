"""What follows from a likelihood: deviances, profile intervals and likelihood-ratio tests."""
