"""Progress bars for long work, shown only to someone who is watching a terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

NOTICEABLE = 2.0  # seconds: work that is usually quicker waits this long to show its bar


class _Screen:
    """One display for all the bars, since a terminal cannot keep two up to date."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.bars: Any = None

    @property
    def is_watched(self) -> bool:
        try:
            return self.bars is not None or sys.stderr.isatty()
        except (AttributeError, ValueError):  # there is no standard error, or it is closed
            return False

    def add(self, description: str, total: int | None, done: int) -> Any:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress, TimeElapsedColumn

        if self.bars is None:
            columns = (*Progress.get_default_columns(), TimeElapsedColumn())
            # Redirected, results printed meanwhile would move to standard error with the bar.
            self.bars = Progress(
                *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
            )
            self.bars.start()
        return self.bars.add_task(escape(description), total=total, completed=done)

    def remove(self, task: Any) -> None:
        if len(self.bars.tasks) > 1:
            self.bars.remove_task(task)
        else:
            bars, self.bars = self.bars, None
            bars.stop()


_screen = _Screen()
_outermost = threading.Lock()


class _Bar:
    def __init__(self, total: int | None, description: str) -> None:
        self.total, self.description = total, description
        self.done, self.task, self.is_over = 0, None, False

    def show(self) -> None:
        with _screen.lock:
            if not self.is_over:
                self.task = _screen.add(self.description, self.total, self.done)

    def advance(self, n: int) -> None:
        with _screen.lock:
            self.done += n
            if self.task is not None:
                _screen.bars.advance(self.task, n)

    def close(self) -> None:
        with _screen.lock:
            self.is_over = True
            if self.task is not None:
                _screen.remove(self.task)


@contextmanager
def progress(
    total: int | None, description: str, at_once: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yield `advance(n)`, which moves a bar on standard error. The bar vanishes at the end.

    With no `total`, it shows only that the work goes on, and for how long it has.
    """
    if not _screen.is_watched:
        yield lambda n: None
        return
    bar = _Bar(total, description)
    timer = threading.Timer(NOTICEABLE, bar.show)
    try:
        bar.show() if at_once else timer.start()
        yield bar.advance
    finally:
        timer.cancel()
        bar.close()


@contextmanager
def sign_of_life() -> Iterator[None]:
    """A bar for work of unknown length, if it turns out to be long and no caller has one."""
    if not _outermost.acquire(blocking=False):
        yield
        return
    try:
        with progress(None, "Working", at_once=False):
            yield
    finally:
        _outermost.release()
