"""No failure of the progress display or of logging reaches the caller."""

import io
import logging
import sys
import threading
import time

import pytest
import rich.progress

from rllib_restore_fix.console import log_safely
from rllib_restore_fix.storage import progress

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


class Terminal(io.StringIO):
    def isatty(self):
        return True


class FailingTerminal(Terminal):
    def write(self, text):
        raise OSError("terminal disconnected")


def raise_error(*arguments, **options):
    raise RuntimeError("injected failure")


def make_closed_stream():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.fixture(autouse=True)
def show_immediately(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_S", 0)
    monkeypatch.setattr(progress, "_REFRESH_INTERVAL_S", 0.001)
    monkeypatch.setenv("TERM", "xterm")


def run_with_progress(stream):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        with progress.show_progress("Saving", 10) as report_progress:
            report_progress(10)
            time.sleep(0.02)
            return "finished"


def test_progress_is_shown_only_on_terminal():
    terminal, file = Terminal(), io.StringIO()
    run_with_progress(terminal)
    run_with_progress(file)
    assert "Saving" in terminal.getvalue()
    assert file.getvalue() == ""


@pytest.mark.parametrize("make_stream", [lambda: None, object, make_closed_stream, FailingTerminal])
def test_unusable_stderr_is_ignored(make_stream):
    assert run_with_progress(make_stream()) == "finished"


@pytest.mark.parametrize(("cls", "method"), [(threading.Thread, "start"), (rich.progress.Progress, "update")])
def test_failure_of_thread_or_rich_is_ignored(monkeypatch, cls, method):
    monkeypatch.setattr(cls, method, raise_error)
    assert run_with_progress(Terminal()) == "finished"


def test_error_inside_block_is_not_suppressed():
    with pytest.raises(RuntimeError, match="injected"), progress.show_progress("Saving"):
        raise_error()


def test_failing_log_handler_is_ignored(monkeypatch):
    handler, messages = logging.Handler(), []
    handler.emit = lambda record: raise_error(messages.append(record.getMessage()))
    monkeypatch.setattr(logging.getLogger("rllib_restore_fix"), "handlers", [handler])
    log_safely(logging.WARNING, "100% saved")
    assert messages == ["100% saved"]
