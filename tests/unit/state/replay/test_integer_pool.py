import numpy as np
import pytest

from rllib_restore_fix.state.replay.incremental.index import IntegerPool

pytestmark = pytest.mark.any_ray


@pytest.mark.parametrize("maximum", [0, 1, 500])
@pytest.mark.parametrize("count", [0, 1000])
def test_values_inside_and_outside_the_pool_become_equal_ints(maximum, count):
    values = np.random.default_rng(0).integers(-5, 1000, count)
    converted = IntegerPool(maximum).convert_to_list(values)
    assert converted == values.tolist()
    assert all(type(value) is int for value in converted)


def test_equal_values_share_one_object():
    pool = IntegerPool(1000)
    assert pool.convert_to_list(np.array([1000]))[0] is pool.convert_to_list(np.array([1000]))[0]
