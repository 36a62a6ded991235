"""A progress bar for long work, shown only to someone who is watching a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(total: int, description: str) -> Iterator[Callable[[int], None]]:
    """Yield `advance(n)`, which moves a bar on standard error. The bar vanishes at the end."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda n: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # Redirected, results printed meanwhile would move to standard error with the bar.
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda n: bar.advance(task, n)
