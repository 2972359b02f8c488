"""The layout of packed texts. The tests with real encoders are among the integrations."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferry.core.errors import LoadError
from inferry.runtimes.hf.agreement import Reference, is_independent_of_batch
from inferry.runtimes.hf.embeddings import Embedder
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


def encoder_of(run):
    """A text has a token for each of its characters."""
    encoder = mock.Mock(limit=512, prompts={}, can_batch=True, is_packing=True)
    encoder.count_tokens.side_effect = lambda rows, _: list(map(len, rows))
    encoder.run.side_effect = lambda rows, _: np.array(list(map(run, rows)))
    return encoder


def test_an_encoder_that_packs_gets_its_short_texts_in_one_call():
    encoder = encoder_of(lambda text: [len(text)])
    result = Embedder(encoder, truncate=False).predict(["a" * 40, "a", "a" * 10])
    assert (result["output"].tolist(), encoder.run.call_count) == ([[40], [1], [10]], 1)


def test_an_encoder_that_takes_only_one_text_is_not_batched():
    encoder = encoder_of(len)
    assert is_independent_of_batch(encoder, ranks=False, has_low_precision=False)
    encoder.run.side_effect = lambda rows, _: np.ones(len(rows)).reshape(1)
    assert not is_independent_of_batch(encoder, ranks=False, has_low_precision=False)


def test_a_tiny_probability_must_agree_in_its_leading_digits():
    def ranker(low_score):
        return encoder_of(lambda pair: low_score if pair[0] == "a" else 0.99)

    reference = Reference(ranker(1e-5), ranks=True)
    reference.check(ranker(1.0001e-5))
    with pytest.raises(LoadError, match="results differ"):
        reference.check(ranker(2e-5))
