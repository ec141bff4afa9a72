import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from federation import CorruptDataError
from federation.wire.matching import Matcher, Misses
from federation.wire.patches import apply_patch, make_patch

STRIDE, SLOW, GIGABIT = 983_040, 12.5e6, 125e6


class Base:
    def __init__(self, content, attempt=b"base"):
        self.content, self.attempt, self.size = content, attempt, len(content)

    def read(self, offset, size):
        part = bytes(min(size, max(0, -offset))) + self.content[max(0, offset) : max(0, offset + size)]
        return np.frombuffer(part.ljust(size, b"\0"), np.uint8)


def share_sent(new, *olds, rate=SLOW, stride=STRIDE, misses=None):
    """Also checks that each patch gives its slice back."""
    bases = {bytes([number]): Base(old, bytes([number])) for number, old in enumerate(olds)}
    matchers, sent, misses = [Matcher(base) for base in bases.values()], 0, misses or Misses()
    for offset in range(0, len(new), stride):
        data = new[offset : offset + stride]
        if patch := make_patch(data, offset, matchers, rate, misses):
            assert apply_patch(patch.payload, len(data), bases.get(patch.base)) == data
        sent += min(len(data), len(patch.payload if patch else data))
    return sent / len(new)


def weights(count=1_500_000, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32) / 10


def trained(array):
    return array + weights(len(array), seed=99) / 500


def as_bytes(array, kind):
    return (
        (array.view(np.uint32) >> 16).astype(np.uint16).tobytes()
        if kind == "bfloat16"
        else array.astype(kind).tobytes()
    )


@pytest.mark.parametrize(
    ("kind", "share"), [("float32", 0.62), ("bfloat16", 0.25), ("float16", 0.45), ("float64", 0.4)]
)
@pytest.mark.parametrize("shift", [0, 1, -3, 64, 2_000_001])
def test_floats_that_changed_a_little_are_found_wherever_they_have_moved(kind, share, shift):
    filler, old, new = (
        weights(seed=5).tobytes()[: abs(shift)],
        as_bytes(weights(), kind),
        as_bytes(trained(weights()), kind),
    )
    old, new = (old, filler + new) if shift > 0 else (filler + old, new)
    assert share_sent(new, old) * len(new) < share * (len(new) - max(0, shift)) + max(0, shift)


def test_tensors_as_plain_bytes_under_names_that_change_in_length():
    tensors = np.split(weights(), [10, 100_000, 100_300, 400_000, 900_000])
    old = pickle.dumps({f"layer {number}": each.tobytes() for number, each in enumerate(tensors)})
    new = pickle.dumps({"x" * 7 * number: trained(each).tobytes() for number, each in enumerate(tensors)})
    assert share_sent(new, old) < 0.63


def test_what_has_not_changed_costs_next_to_nothing_on_any_line_that_is_patched():
    old = weights()
    new = np.concatenate([old[:1_350_000], trained(old[1_350_000:])])
    assert share_sent(new.tobytes(), old.tobytes()) < 0.07
    assert 0.1 < share_sent(new.tobytes(), old.tobytes(), rate=GIGABIT) < 0.11


def test_text_that_has_moved_is_found_too():
    text = np.random.default_rng(0).integers(97, 123, 3_000_000, np.uint8).tobytes()
    assert share_sent(text[1_000_003:] + text[:1_000_003], text) < 0.03


def test_the_closer_of_two_bases_is_used():
    new, far = weights().tobytes(), trained(weights()).tobytes()
    assert share_sent(new, far, new) < 0.001


def test_planes_are_made_only_where_the_line_repays_them():
    assert 0.8 < share_sent(weights().tobytes(), weights(seed=1).tobytes()) < 0.87
    assert share_sent(weights().tobytes(), rate=GIGABIT / 2) == 1
    assert share_sent(np.random.default_rng(0).bytes(2_000_000)) == 1


@given(st.integers(1, 40_000), st.integers(1, 70_000), st.integers(-20_000, 20_000), st.integers(0, 3))
def test_any_patch_gives_its_slice_back(size, stride, shift, kind):
    old = weights(20_000).tobytes()
    new = [old, trained(weights(20_000)).tobytes(), bytes(80_000), old[::-1]][kind]
    share_sent((new[shift:] + new)[:size], old, stride=max(stride, size // 20))


@given(st.data())
def test_a_wrong_base_or_a_damaged_patch_is_noticed(data):
    old, new = weights(10_000).tobytes(), trained(weights(10_000)).tobytes()
    payload = bytearray(make_patch(new, 0, [Matcher(Base(old))], SLOW, Misses()).payload)
    for base in None, Base(new), Base(old[:-1]):
        with pytest.raises(CorruptDataError):
            apply_patch(payload, len(new), base)
    payload[data.draw(st.integers(0, 60))] = data.draw(st.integers(0, 255))
    try:
        restored = apply_patch(payload, len(new), Base(old))
    except CorruptDataError:
        return
    assert restored == new


def test_an_unrelated_base_costs_a_fast_line_little_and_is_still_found_where_it_fits(monkeypatch):
    looks, guesses, count = [], Matcher._guesses, 64 << 18
    monkeypatch.setattr(Matcher, "_guesses", lambda *arguments: looks.append(1) or guesses(*arguments))
    old, new = weights(2 * count), weights(2 * count, seed=1)
    new[count:] = old[count:]
    assert share_sent(new.tobytes(), old.tobytes(), rate=100e6, stride=1 << 20) < 0.56
    assert len(looks) < 12


def test_values_that_never_fit_their_bases_are_seldom_searched_for_but_found_once_they_do(monkeypatch):
    looks, guesses, misses = [], Matcher._guesses, Misses()
    monkeypatch.setattr(Matcher, "_guesses", lambda *arguments: looks.append(1) or guesses(*arguments))
    values = [weights(1 << 18, seed).tobytes() for seed in range(13)]
    for old, new in itertools.pairwise(values):
        share_sent(new, old, rate=1e5, stride=1 << 16, misses=misses)
    assert len(looks) < 12 * 16 / 8
    shares = [share_sent(b"moved" + values[0], values[0], stride=1 << 16, misses=misses) for _ in range(5)]
    assert shares[-1] < 0.01
