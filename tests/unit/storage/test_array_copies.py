"""Copies of arrays for a background save, and pickles whose arrays are written later."""

import pickle

import numpy as np
import pytest

from rllib_restore_fix.storage.array_copies import MIN_SHARED_BYTES, ArrayCopies


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("seed", range(3))
def test_completed_pickle_has_the_values_from_before_a_change(tmp_path, seed, protocol):
    rng, copies, file = np.random.default_rng(seed), ArrayCopies({}), tmp_path / "state.pkl"
    shapes = [(3,), (MIN_SHARED_BYTES,), (600, 500)]
    arrays = [rng.integers(9, size=shapes[rng.integers(3)]).astype(rng.choice(["u1", "f4", "c8"])) for _ in range(8)]
    arrays += [arrays[0], np.ones((600, 500)).T]
    expected = [array.copy() for array in arrays]
    file.write_bytes(pickle.dumps([("text", copies.defer_array(array)) for array in arrays], protocol))
    copies.finish_copying()
    for array in arrays:
        array[...] = 10
    copies.complete_pickles([file])
    loaded = [array for _, array in pickle.loads(file.read_bytes())]
    np.testing.assert_equal(loaded, expected)
    assert [(array.dtype, array.flags.writeable) for array in loaded] == [(array.dtype, True) for array in expected]


def test_views_of_one_array_share_a_copy_whose_memory_the_next_save_reuses():
    array, copies = np.ones((512, 512), np.float32), ArrayCopies({})
    first_copy = copies.copy_array(array)
    assert np.shares_memory(first_copy, copies.copy_array(array.ravel()))
    copies.finish_copying()
    next_copies = ArrayCopies(copies.buffers)
    assert np.shares_memory(first_copy, next_copies.copy_array(np.zeros_like(array)))
    next_copies.finish_copying()
    assert not first_copy.any()
