"""Random sequences of training, edits, saves, kills, corruption and restores, checked against a model of the run."""

import math
import os
import random
import shutil

import pytest
from support import policy_scenarios, scenarios
from support.corruption import CORRUPTIONS
from support.killing import kill_at_line
from support.processes import run_in_new_process
from support.replay import list_reward_arrays, list_rewards
from support.training import build_algorithm, get_trained_network, hash_weights

from rllib_restore_fix import SaveError
from rllib_restore_fix.formats.discovery import is_checkpoint, open_verified
from rllib_restore_fix.state.replay.incremental import items
from rllib_restore_fix.storage.commit import delete_checkpoint
from rllib_restore_fix.storage.location import Location

SEQUENCE_COUNT, STEP_COUNT, KEEP_COUNT = 100, 8, 3


class Run:
    """A run that keeps three checkpoints. The model is the state that each checkpoint number must have."""

    def __init__(self, algorithm, directory, rng):
        self.algorithm, self.directory, self.rng = algorithm, directory, rng
        self.expected_states, self.next_number = {}, 0
        self.corrupt_number = None
        """The checkpoint that was the newest when a file was corrupted, until no checkpoint has that file."""
        self.save()
        self.train()
        self.save()

    def get_state(self):
        return self.algorithm.iteration, hash_weights(self.algorithm), list_rewards(self.algorithm)

    def get_directory(self, number):
        return self.directory / f"checkpoint_{number:06d}"

    def train(self):
        self.algorithm.train()

    def edit(self):
        self.rng.choice(list_reward_arrays(self.algorithm))[0] = self.rng.random()

    def record_save(self):
        self.expected_states[self.next_number] = self.get_state()
        self.next_number += 1

    def save(self):
        directory = self.get_directory(self.next_number)
        self.record_save()
        if self.rng.random() < 0.5:
            self.algorithm.save(directory)
        else:
            future = self.algorithm.save_async(directory)
            self.edit()
            future.result()
        assert open_verified(Location.resolve(self.get_directory(self.next_number - 1))).corruption == []
        for number in sorted(self.expected_states)[:-KEEP_COUNT]:
            delete_checkpoint(Location.resolve(self.get_directory(number)))
            del self.expected_states[number]

    def save_diverged(self):
        next(get_trained_network(self.algorithm).parameters()).data.view(-1)[0] = math.nan
        with pytest.raises(SaveError, match="diverged"):
            self.algorithm.save(self.get_directory(self.next_number - self.rng.randrange(2)))
        self.restore()

    def kill_during_save(self):
        directory = self.get_directory(self.next_number)
        kill_at_line(self.directory, self.rng.randrange(12), self.algorithm.save, directory)
        if is_checkpoint(Location.resolve(directory)):
            self.record_save()
        self.restore()

    def corrupt_file(self):
        """Corrupt one file of any checkpoint, if the previous fault is no longer in the run."""
        if self.corrupt_number is None or self.corrupt_number < min(self.expected_states):
            self.corrupt_number = max(self.expected_states)
            directory = self.get_directory(self.rng.choice([self.corrupt_number, *self.expected_states]))
            pattern = self.rng.choice(["*", "chunks/*"])
            self.rng.choice(CORRUPTIONS)(self.rng.choice(sorted(filter(os.path.isfile, directory.rglob(pattern)))))

    def delete_oldest(self):
        if len(self.expected_states) > 2 and self.corrupt_number is None:
            shutil.rmtree(self.get_directory(min(self.expected_states)))
            del self.expected_states[min(self.expected_states)]

    def restore(self):
        self.algorithm.restore(self.directory, strict=True)
        report, numbers = self.algorithm.restore_report, sorted(self.expected_states)
        number = int(report.path.rpartition("_")[2])
        if number != numbers[-1]:
            assert (number, self.corrupt_number) == (numbers[-2], numbers[-1])
            assert report.corruption
        assert report.exact
        assert self.get_state() == self.expected_states[number]


def run_sequences(scenario_name, root):
    """Return how often each outcome of a restore occurred."""
    items.CHUNK_STEPS, os.fsync = 16, lambda descriptor: None
    scenario_module = {"learner": scenarios, "policy": policy_scenarios}[scenario_name]
    config = scenario_module.make_dqn_config().reporting(min_sample_timesteps_per_iteration=6)
    config.replay_buffer_config["capacity"] = 60
    algorithm, outcomes = build_algorithm(config), {"repaired": 0, "skipped": 0}
    algorithm.train()
    for seed in range(SEQUENCE_COUNT):
        rng = random.Random(seed)
        run = Run(algorithm, root / str(seed), rng)
        steps = [run.train, run.edit, run.save, run.corrupt_file] * 2
        steps += [run.restore, run.kill_during_save, run.save_diverged, run.delete_oldest]
        for step in [*rng.choices(steps, k=STEP_COUNT), run.restore]:
            try:
                step()
            except BaseException as error:
                raise AssertionError(f"Seed {seed} failed in {step.__name__}.") from error
        sentences = " ".join(algorithm.restore_report.corruption)
        outcomes["repaired"] += "reconstructed" in sentences
        outcomes["skipped"] += "Skipped" in sentences
        shutil.rmtree(run.directory)
    return outcomes


@pytest.mark.parametrize("scenario_name", ["learner", "policy"])
def test_no_sequence_with_one_fault_loses_the_run_or_restores_a_stale_value(cluster, tmp_path, scenario_name):
    outcomes = run_in_new_process(run_sequences, scenario_name, tmp_path, address=cluster)
    assert all(outcomes.values()), f"The sequences must include a repair and a fallback: {outcomes}"
