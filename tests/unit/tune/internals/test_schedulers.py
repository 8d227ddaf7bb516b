import pytest
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, HyperBandScheduler
from support.stub_trials import make_result, make_session

from rllib_restore_fix.tune.internals.schedulers import has_reached_max_t


@pytest.mark.parametrize("cls", [ASHAScheduler, HyperBandScheduler])
@pytest.mark.parametrize("stop_last_trials", [False, True])
def test_max_t_is_a_limit_only_if_the_scheduler_stops_trials_there(cls, stop_last_trials):
    session = make_session(cls(max_t=4, stop_last_trials=stop_last_trials))
    assert not has_reached_max_t(session, make_result(3))
    assert has_reached_max_t(session, make_result(4)) == stop_last_trials


def test_default_scheduler_has_no_max_t():
    assert not has_reached_max_t(make_session(FIFOScheduler()), make_result(10**6))
