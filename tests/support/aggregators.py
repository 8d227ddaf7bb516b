"""IMPALA with aggregators, and learner connectors whose state is in those actors."""

import random

from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2

from rllib_restore_fix import CheckpointAttributes, compat
from support.scenarios import make_impala_config


class CountingConnector(ConnectorV2):
    """Its attribute is saved automatically."""

    def __init__(self):
        super().__init__()
        self.call_count = 0

    def __call__(self, *, batch, **kwargs):
        self.call_count += 1
        return batch


class DeclaringConnector(CheckpointAttributes, CountingConnector):
    checkpoint_attributes = ("call_count",)


class GetStateConnector(CountingConnector):
    checkpoint_exclude = ("call_count",)

    def get_state(self, *args, **kwargs):
        return {"call_count": self.call_count}

    def set_state(self, state):
        self.call_count = state["call_count"]


def make_connectors(observation_space, action_space):
    return [CountingConnector(), DeclaringConnector(), GetStateConnector()]


def make_aggregator_config(aggregator_count):
    config = make_impala_config(IMPALAConfig()).training(learner_connector=make_connectors)
    key = "num_aggregator_actors_per_learner"
    config[compat.SETTING_NAMES.get(key, key)] = aggregator_count
    return config


def list_counting_connectors(worker):
    return [each for each in worker._learner_connector.connectors if isinstance(each, CountingConnector)]


def set_call_counts(worker, worker_id):
    for connector in list_counting_connectors(worker):
        connector.call_count = 5 + worker_id.index
    random.seed(123)


def get_call_counts(worker, worker_id):
    return [connector.call_count for connector in list_counting_connectors(worker)]


def get_random_state(worker, worker_id):
    return random.getstate()
