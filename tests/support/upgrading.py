"""Upgrades a checkpoint of an older Ray, and checks the result."""

from rllib_restore_fix import from_checkpoint
from rllib_restore_fix.storage.location import read_directory
from support.commands import run_cli
from support.old_checkpoints import assert_matches_recorded_outputs, get_upgrade_arguments
from support.training import hash_weights, train_iterations


def upgrade_and_train(fixtures, name, output_directory, *options):
    source_directory = fixtures.joinpath(*name.split("/")[:2])
    original_files = read_directory(source_directory)
    output = run_cli("upgrade", fixtures / name, output_directory, *get_upgrade_arguments(name), *options)
    assert read_directory(source_directory) == original_files
    assert_matches_recorded_outputs(fixtures, name, output_directory)
    algorithm = from_checkpoint(output_directory)
    digest = hash_weights(algorithm)
    iterations = train_iterations(algorithm, 1)
    algorithm.stop()
    assert (iterations[0]["iteration"], iterations[0]["weights"] != digest) == (3, True)
    return output
