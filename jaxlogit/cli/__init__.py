"""The command line. JAX and pandas are imported only once the options have been checked."""

from jaxlogit.cli.program import main

__all__ = ["main"]
