"""Random nested data, and a bit-exact comparison of it."""

from collections import deque

import numpy as np

SCALARS = [
    None, True, False, 0, -1, 2**63 - 1, -(2**63), 2**130, 0.0, -0.0, 1 / 3, float("inf"), float("nan"),
    "", "ü\0\ud800",
    b"", b"\xff", np.float32(0.1), np.float64(0.1), np.float16(3), np.int8(-3), np.uint64(2**64 - 1), np.bool_(True),
]  # fmt: skip


def make_random_array(rng):
    shape = [rng.choice([0, 1, 3, 40]) for _ in range(rng.randrange(4))]
    array = np.random.default_rng(rng.randrange(99)).uniform(0, 200, shape)
    array = np.asarray(array).astype(rng.choice(["f4", "f8", ">f4", "u1", "i8", "?", "c8"]))
    return rng.choice([array, array.T, array[::2] if shape else array])


def make_random_value(rng, depth=0):
    variant = rng.randrange(8 if depth < 3 else 2)
    if variant == 0:
        return make_random_array(rng)
    if variant == 1:
        return rng.choice(SCALARS)
    count = rng.choice([0, 1, 2, 20 if depth < 2 else 3])
    if variant == 2:
        return [rng.choice(rng.choice([SCALARS, SCALARS[3:7], SCALARS[8:13]])) for _ in range(count)]
    if variant == 3:
        return [{"a": make_random_value(rng, depth + 2), "b": (i, rng.choice(SCALARS))} for i in range(count)]
    items = [make_random_value(rng, depth + 1) for _ in range(count)]
    if variant == 4:
        return {rng.choice([i, str(i), (i, "x"), None]): item for i, item in enumerate(items)}
    if variant == 5:
        return deque(items, rng.choice([None, 50]))
    return tuple(items) if variant == 6 else items


def make_exact_key(value):
    """Return a key that is equal for two values only if their types, item order and bits are."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(make_exact_key(key), make_exact_key(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [make_exact_key(item) for item in value]
    return type(value), repr(value)
