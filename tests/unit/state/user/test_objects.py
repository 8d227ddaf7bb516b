"""The rules for edited code, exclusions, the explicit protocol, and values that cannot be saved."""

import logging
import socket
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from support.user_state import Process

from rllib_restore_fix import CheckpointAttributes
from rllib_restore_fix.state.common.user_state import capture_protocol_state
from rllib_restore_fix.state.core.part import SaveContext
from rllib_restore_fix.state.user import baseline

SCRIPT = """
SCALE, CALL_COUNT = {scale}, 0


class Simulation:
    def __init__(self):
        self.friction, self.position = {friction}, 0


class Callback:
    threshold = {threshold}
    best_returns = []

    def __init__(self):
        self.bonus, self.level, self.simulation = {bonus}, 0, Simulation()
        self.options = {{"rate": {rate}, "count": 0}}
        {extra}

    def on_train_result(self):
        global CALL_COUNT
        CALL_COUNT += SCALE
        self.level += 1
        self.simulation.position += 1
        self.options["count"] += 1
        self.best_returns.append(self.level)
"""
FIRST_VERSION = {"scale": 1, "friction": 0.1, "threshold": 5, "bonus": 1.0, "rate": 0.5, "extra": ""}


def run_script(**edits):
    namespace = {"__name__": "__main__"}
    exec(SCRIPT.format(**FIRST_VERSION | edits), namespace)
    return namespace["Callback"](), namespace


def save_trained_callback():
    callback, _ = run_script()
    process = Process(callback=callback)
    for _ in range(3):
        callback.on_train_result()
    return process.save()


def test_edited_constants_take_effect_beside_the_restored_state():
    callback, namespace = run_script(scale=2, friction=0.2, threshold=6, bonus=2.0, rate=0.25, extra="self.added = 7")
    outcome = Process(callback=callback).restore(save_trained_callback())
    assert (callback.level, callback.simulation.position, callback.best_returns) == (3, 3, [1, 2, 3])
    assert (callback.bonus, callback.simulation.friction, callback.threshold, callback.added) == (2.0, 0.2, 6, 7)
    assert callback.options == {"rate": 0.25, "count": 3}
    assert (namespace["SCALE"], namespace["CALL_COUNT"]) == (2, 3)
    assert outcome.lost == {}
    assert {(change.key, change.old, change.new) for change in outcome.changes} >= {
        ("Callback.bonus", 1.0, 2.0),
        ("global SCALE", 1, 2),
    }


def test_unedited_code_reports_no_change():
    outcome = Process(callback=run_script()[0]).restore(save_trained_callback())
    assert (outcome.lost, outcome.changes) == ({}, [])


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.parametrize("make_dataset", [np.ones, lambda size: pd.DataFrame({"price": np.ones(size)})])
def test_a_dataset_is_stored_only_once_it_has_changed(make_dataset):
    holder = Holder(dataset=make_dataset(100_000))
    process = Process(holder=holder)
    assert len(process.save()) < 2000
    values = np.random.default_rng(0).random(100_000)
    holder.dataset[slice(None) if isinstance(holder.dataset, np.ndarray) else "price"] = values
    restored = Holder(dataset=make_dataset(100_000))
    Process(holder=restored).restore(process.save())
    assert np.ravel(restored.dataset).tolist() == values.tolist()


def test_a_constant_frame_is_not_read_at_a_save(monkeypatch):
    process = Process(holder=Holder(dataset=pd.DataFrame({"price": np.ones(10)})))
    monkeypatch.setattr(baseline, "compute_pickle_digest", lambda value: pytest.fail("the frame was hashed"))
    process.save()
    assert process.save_losses == {}


def test_a_changed_secret_is_reported_without_its_value():
    saved = Process(holder=Holder(api_key="old-value")).save()
    (change,) = Process(holder=Holder(api_key="new-value")).restore(saved).changes
    assert change.key == "Holder.api_key" and "-value" not in str(change)


def test_a_connection_is_a_loss_and_its_port_is_not_restored():
    with socket.socket() as first, socket.socket() as second:
        holder, restored = Holder(connection=first, port=0, count=0), Holder(connection=second, port=0, count=0)
        process = Process(holder=holder)
        holder.port, holder.count = 5000, 3
        Process(holder=restored).restore(process.save())
    assert "Holder.connection (socket) cannot be saved" in process.save_losses["user_state"]
    assert vars(restored) == {"connection": second, "port": 0, "count": 3}


class WithExclusions(Holder):
    checkpoint_exclude = ("thread",)


class WithMoreExclusions(WithExclusions):
    checkpoint_exclude = ("cache",)


def test_excluded_attributes_are_neither_saved_nor_reported():
    holder, restored = (WithMoreExclusions(thread=threading.Thread(), cache={}, count=0) for _ in range(2))
    process = Process(holder=holder)
    holder.cache["key"], holder.count = 1, 3
    Process(holder=restored).restore(process.save())
    assert (process.save_losses, restored.cache, restored.count) == ({}, {}, 3)


class Declared(CheckpointAttributes, Holder):
    checkpoint_attributes = ("level",)


class Extended(Declared):
    checkpoint_attributes = ("multiplier", "levle")


def test_a_changed_attribute_that_is_not_declared_is_a_loss():
    holder = Declared(level=0, history=[], constant=1)
    process = Process(holder=holder)
    holder.level += 1
    process.save()
    assert process.save_losses == {}
    holder.history.append(1)
    process.save()
    assert process.save_losses["user_state"].startswith("Declared.history changed, but the class does not save it")


def test_a_subclass_extends_the_declaration_and_a_misspelled_name_gets_a_suggestion(caplog):
    with caplog.at_level(logging.WARNING, "rllib_restore_fix"):
        state = capture_protocol_state(Extended(level=2, multiplier=3), "user_state", SaveContext())
    assert state.value == {"level": 2, "multiplier": 3}
    assert "Extended.checkpoint_attributes lists 'levle', which it does not have. Did you mean 'level'?" in caplog.text


def test_a_declared_parameter_stays_attached_to_its_optimizer():
    holder = Extended(multiplier=torch.nn.Parameter(torch.zeros(1)))
    optimizer = torch.optim.SGD([holder.multiplier], lr=1)
    holder.restore_checkpoint_state({"multiplier": torch.nn.Parameter(torch.full((1,), 5.0))})
    holder.multiplier.sum().backward()
    optimizer.step()
    assert holder.multiplier.item() == 4


class WithMethods(Holder):
    def checkpoint_state(self):
        return {"count": self.count}

    def restore_checkpoint_state(self, state):
        self.count = state["count"] * 10


def test_the_protocol_of_a_nested_object_takes_precedence():
    holder, restored = (Holder(inner=WithMethods(count=0)) for _ in range(2))
    process = Process(holder=holder)
    holder.inner.count = 3
    Process(holder=restored).restore(process.save())
    assert (process.save_losses, restored.inner.count) == ({}, 30)


class Unpicklable(tuple):
    def __reduce__(self):
        raise TypeError("no pickles")


def test_an_unpicklable_value_costs_only_its_attribute():
    holder, restored = Holder(count=0), Holder(count=0)
    process = Process(holder=holder)
    holder.count, holder.value = 3, Unpicklable()
    Process(holder=restored).restore(process.save())
    assert "Holder.value (TypeError: no pickles) cannot be saved" in process.save_losses["user_state"]
    assert vars(restored) == {"count": 3}


def test_state_under_an_object_that_the_code_no_longer_builds_is_a_loss():
    holder = Holder(inner=Holder(count=0))
    process = Process(holder=holder)
    holder.inner.count = 3
    outcome = Process(holder=Holder()).restore(process.save())
    assert "the current code does not build Holder inner" in outcome.lost["user_state"]
