"""The three kernels: each adds up a loss and its derivatives over one kind of unit."""
