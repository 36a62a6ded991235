"""The functions and results that users meet. The only layer that turns float64 on."""
