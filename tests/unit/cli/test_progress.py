import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from rllib_restore_fix.cli import progress
from rllib_restore_fix.manager.stop_conditions import ITERATION, MEAN_RETURN, STEPS, Metrics, StopCondition


@pytest.fixture
def show_iteration(monkeypatch):
    """Display iteration 5 of a run that resumed at iteration 4, ten seconds earlier."""
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, *[10] * 5]).__next__))

    def render_output(conditions, is_terminal=False):
        console = Console(file=io.StringIO(), force_terminal=is_terminal, width=120, highlight=False)
        initial = Metrics({ITERATION: 4, STEPS: 4000, MEAN_RETURN: 12.5})
        with progress.TrainingProgress(console, conditions, initial) as display:
            display.show_iteration(Metrics({ITERATION: 5, STEPS: 5000}))
        return console.file.getvalue()

    return render_output


def test_time_left_is_that_of_the_nearest_condition_at_the_rate_since_the_resume(show_iteration):
    conditions = [StopCondition(ITERATION, 100), StopCondition("timesteps_total", 8000)]
    assert show_iteration(conditions) == "iteration 5/100: 5,000 steps, return 12.50, 0:00:30 left\n"


def test_condition_on_the_return_gives_no_time_left(show_iteration):
    assert show_iteration([StopCondition(MEAN_RETURN, 100)]) == "iteration 5: 5,000 steps, return 12.50\n"


def test_terminal_shows_a_bar(show_iteration):
    output = show_iteration([StopCondition(ITERATION, 10)], is_terminal=True)
    assert "━" in output
    assert "50%" in output
    assert "return 12.50, 0:00:50 left" in output
