"""The layout of packed texts. The tests with real encoders are among the integrations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferry.runtimes.hf.packing import Packing, group_for_packing

pytestmark = pytest.mark.in_process

LENGTHS = st.lists(st.integers(0, 40) | st.integers(0, 200), min_size=1, max_size=24).filter(any)


@given(LENGTHS, st.integers(0, 200), st.booleans())
def test_each_text_comes_back_whole_and_meets_no_other(lengths, spare, pads_left):
    limit, columns = max(lengths) + spare, np.arange(max(lengths))
    mask = (columns[::-1] if pads_left else columns) < np.array(lengths)[:, None]
    tokens = np.arange(mask.size).reshape(mask.shape)
    packing = Packing(mask, limit)
    packed = packing.pack(tokens)
    assert packed.shape[1] <= limit
    assert packing.saves_tokens == (packed.size < tokens.size)
    assert packed.size <= tokens.size

    unpacked, attends = packing.unpack(packed), packing.unpack(packing.attention_bias()[:, 0] == 0)
    rows = packing.unpack(np.indices(packed.shape)[0])
    np.testing.assert_array_equal(unpacked[mask], tokens[mask])
    for text, own in enumerate(mask):
        assert set(unpacked[text]) <= set(tokens[text])
        for column in np.flatnonzero(own):
            assert packed[rows[text, column]][attends[text, column]].tolist() == tokens[text, own].tolist()


@given(LENGTHS, st.integers(200, 1000))
def test_each_text_is_in_one_call(lengths, call_tokens):
    groups = group_for_packing(lengths, call_tokens, 200)
    assert sorted(text for group in groups for text in group) == list(range(len(lengths)))
    assert all(len(group) > 0 and sum(lengths[text] for text in group) <= call_tokens + 64 for group in groups)


def test_short_texts_of_mixed_lengths_make_one_call_with_no_padding():
    lengths = [30, 5, 10, 15, 20, 10]
    assert group_for_packing([*lengths, 100], 1024, 512) == [[1, 2, 5, 3, 4, 0], [6]]
    mask = np.arange(30) < np.array(lengths)[:, None]
    assert Packing(mask, 512).pack(mask).shape == (3, 30)
