"""A SavedModel that Keras wrote, and not RLlib."""

import numpy as np
import pytest
from support.processes import get_tensorflow_variables, run_in_new_process

from rllib_restore_fix import read_weights

pytestmark = [pytest.mark.tensorflow, pytest.mark.any_ray]


def save_trained_model(directory):
    from tensorflow import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, name="a"), keras.layers.Dense(2, name="b")])
    model.compile(keras.optimizers.legacy.Adam(), "mse")
    model.train_on_batch(np.ones((2, 3)), np.ones((2, 2)))
    model.save(directory)
    return {weight.name.removesuffix(":0"): weight.numpy() for weight in model.weights}


def test_optimizer_slots_are_neither_weights_nor_a_policy(tmp_path):
    expected = run_in_new_process(save_trained_model, str(tmp_path / "model"), **get_tensorflow_variables())
    np.testing.assert_equal(read_weights(tmp_path / "model"), {"default_policy": expected})
