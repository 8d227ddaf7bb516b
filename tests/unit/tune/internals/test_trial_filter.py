from unittest import mock

from ray.tune.search import Searcher

from rllib_restore_fix.tune.internals.trial_filter import TrialFilter


def test_only_the_events_of_open_trials_reach_the_searcher():
    searcher = mock.Mock(**{"suggest.side_effect": [{}, None, Searcher.FINISHED]})
    trial_filter, trial_ids = TrialFilter(searcher, lambda: True), ("suggested", "postponed", "finished")
    assert [trial_filter.suggest(trial_id) for trial_id in trial_ids] == [{}, None, Searcher.FINISHED]
    searcher.reset_mock()
    for trial_id in trial_ids * 2:
        trial_filter.on_trial_result(trial_id, {})
        trial_filter.on_pause(trial_id)
        trial_filter.on_unpause(trial_id)
        trial_filter.on_trial_complete(trial_id, error=True)
    assert searcher.mock_calls == [
        mock.call.on_trial_result("suggested", {}),
        mock.call.on_pause("suggested"),
        mock.call.on_unpause("suggested"),
        mock.call.on_trial_complete(trial_id="suggested", result=None, error=True),
    ]


def test_searcher_is_not_asked_at_the_concurrency_limit():
    searcher = mock.Mock()
    assert TrialFilter(searcher, lambda: False).suggest("a") is None
    searcher.suggest.assert_not_called()
