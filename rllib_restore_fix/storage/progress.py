"""Progress bars for saves and restores. No failure to display one reaches the caller."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from rllib_restore_fix.console import sanitize_text

DELAY_S = 1.0
"""An operation that finishes sooner shows no progress bar."""
_REFRESH_INTERVAL_S = 0.2
# A terminal that is suspended blocks every write.
_JOIN_TIMEOUT_S = 5.0
ProgressCallback = Callable[[int], None]


@contextlib.contextmanager
def show_progress(activity: str, total: int | None = None) -> Iterator[ProgressCallback]:
    """Show a progress bar during the block, if stderr is a terminal.

    Args:
        activity: The label of the bar.
        total: The expected number of bytes, if known.

    Yields:
        A thread-safe function to call with each number of bytes that was processed.
    """
    byte_counts: list[int] = []
    finished = threading.Event()

    def run_display() -> None:
        # rich raises SystemExit on a broken pipe.
        with contextlib.suppress(Exception, SystemExit):
            if not (DELAY_S and finished.wait(DELAY_S)):
                _render_progress(activity, total, byte_counts, finished)

    thread = _start_display_thread(run_display)
    try:
        yield byte_counts.append
    finally:
        finished.set()
        if thread is not None:
            thread.join(_JOIN_TIMEOUT_S)


def _start_display_thread(run_display: Callable[[], None]) -> threading.Thread | None:
    # stderr may be None, closed, or a wrapper without `isatty`, and no thread can start at interpreter exit.
    with contextlib.suppress(Exception):
        if sys.stderr.isatty():
            thread = threading.Thread(target=run_display, daemon=True)
            thread.start()
            return thread
    return None


def _render_progress(activity: str, total: int | None, byte_counts: list[int], finished: threading.Event) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, FileSizeColumn, Progress, TextColumn, TimeElapsedColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        FileSizeColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # rich's own refresh thread would not handle errors.
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        task = display.add_task(sanitize_text(activity), total=total, completed=sum(byte_counts))
        while not finished.wait(_REFRESH_INTERVAL_S):
            display.update(task, completed=sum(byte_counts), refresh=True)
