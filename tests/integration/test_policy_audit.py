import pytest
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from support import envs
from support.policy_scenarios import make_ppo_config

from rllib_restore_fix import CheckpointAttributes, audit_resume

pytestmark = pytest.mark.any_ray


class CountingCallback(CheckpointAttributes, DefaultCallbacks):
    results = 0

    def on_train_result(self, **kwargs):
        self.results += 1


def test_a_counter_that_has_no_effect_yet_is_the_only_finding(cluster):
    report = audit_resume(make_ppo_config(env=envs.Walk, callbacks=CountingCallback), before=2, after=1)
    fix = 'in CountingCallback, write: checkpoint_attributes = ("results",)'
    assert report.lost == [("algorithm.0.callbacks.results", "2", "0", fix)]
    assert report.causes == [] and report.after_restore == report.uninterrupted[2:]
