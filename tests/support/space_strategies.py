"""Hypothesis strategies for Gymnasium spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

QUICK_SETTINGS = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)


shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


DTYPES = ["f2", "f4", "f8", "i1", "u1", "i2", "i4", "u4", "i8", "bool"]


@st.composite
def draw_box(draw):
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    shape = draw(shapes)
    if dtype.kind == "f":
        limit = 1e4 if dtype.itemsize == 2 else 1e12
        numbers = st.floats(-limit, limit).map(lambda x: round(x, 3) + 0.0)  # no -0.0
    elif dtype.kind == "b":
        numbers = st.integers(0, 1)
    else:
        numbers = st.integers(max(np.iinfo(dtype).min, -(2**40)), min(np.iinfo(dtype).max, 2**40))
    size = int(np.prod(shape))
    pairs = draw(st.lists(st.tuples(numbers, numbers), min_size=size, max_size=size))
    low, high = (side.reshape(shape) for side in np.sort(np.array(pairs, dtype)).T)
    if dtype.kind == "f":
        low, high = (
            np.full(shape, sign * np.inf, dtype) if draw(st.integers(0, 3)) == 3 else side
            for sign, side in ((-1, low), (1, high))
        )
    return spaces.Box(low, high, shape, dtype)


@st.composite
def draw_multi_discrete(draw):
    shape = draw(shapes.filter(len))
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    counts, starts = generator.integers(1, 6, shape), generator.integers(-5, 6, shape)
    return spaces.MultiDiscrete(counts, draw(st.sampled_from(["i1", "i4", "i8"])), start=starts)


array_spaces = st.one_of(
    draw_box(),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-(10**9), 10**9)),
    draw_multi_discrete(),
    st.builds(spaces.MultiBinary, st.integers(1, 4) | shapes.filter(len)),
)


images = st.sampled_from([(8, 9), (8, 9, 3), (2, 8, 9), (2, 9, 8, 3)]).map(
    lambda shape: spaces.Box(0, 255, shape, np.uint8)
)


observation_spaces = st.recursive(
    array_spaces | images,
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.text("abc./", max_size=2), parts, min_size=1, max_size=3).map(
            lambda items: spaces.Dict(list(items.items()))
        ),
    ),
    max_leaves=4,
)
