"""From values to their mean and sum, with no messages."""

import collections
import itertools
import random
from fractions import Fraction

import numpy as np
import pytest

from federation import ConfigError, CorruptDataError, LimitError
from federation.errors import EncodingError
from federation.sums import shamir
from federation.sums.fixed_point import Bounds, Scale
from federation.sums.layout import Layout
from federation.sums.masks import Lengths, Mask, Vector
from federation.sums.plain import PlainSum
from federation.sums.results import LeafSum, aggregate_of
from federation.sums.update import Update


def no_pause():
    pass


def scale_for(updates):
    bounds = Vector.zeros(Bounds.lengths(updates[0].layout))
    for update in updates:
        bounds.add(Bounds.of(update).vector())
    return Scale(updates[0].layout, Bounds.summed(bounds, len(updates)))


def in_fixed_point(values, weights=None, sites=None):
    updates = list(map(Update, values, weights or itertools.repeat(1)))
    total = Vector.zeros((scale := scale_for(updates)).lengths)
    for site, update in zip(sites or map(str, itertools.count()), updates, strict=False):
        total.add(Vector.received(scale.encode(update, site, no_pause).parts(), scale.lengths))
    return aggregate_of(updates[0].layout, *scale.decode(total, len(updates)), [], no_pause)


def plainly(values, weights=None):
    updates = list(map(Update, values, weights or itertools.repeat(1)))
    total = PlainSum(updates[0].layout)
    for update in updates:
        total.add(update, no_pause)
    totals, weight = total.numbers()
    return aggregate_of(updates[0].layout, [LeafSum(*each) for each in totals], weight, [], no_pause)


both_ways = pytest.mark.parametrize("summed", [in_fixed_point, plainly])


def exact_mean(arrays, weights):
    weights = list(map(Fraction, weights))
    columns = zip(*(each.tolist() for each in arrays), strict=True)
    return [sum(w * Fraction(x) for w, x in zip(weights, column, strict=True)) / sum(weights) for column in columns]


def error_over_bound(mean, arrays, weights):
    (bound,) = exact_mean([np.abs(each).max(keepdims=True) for each in arrays], weights)
    return max(abs(Fraction(x) - y) for x, y in zip(mean.tolist(), exact_mean(arrays, weights), strict=True)) / bound


@both_ways
@pytest.mark.parametrize("scale", [1e-36, 1e-13, 1, 1e6, 5e37])
@pytest.mark.parametrize("sites", [2, 10, 100])
def test_float32_is_within_its_own_rounding(summed, scale, sites):
    chance = np.random.default_rng(sites)
    arrays = [(chance.standard_normal(100) * scale).astype("f4") for _ in range(sites)]
    weights = chance.integers(100, 100_000, sites).tolist()
    mean = summed(arrays, weights).mean
    assert mean.dtype == "f4"
    assert error_over_bound(mean, arrays, weights) < 2**-24


@pytest.mark.parametrize("sites", [20, 128, 500])
def test_many_sites_with_the_same_value_stay_within_it_too(sites):
    frozen = np.random.default_rng(0).uniform(-0.5, 0.5, 1000).astype("f4")
    frozen[0] = 1.0001  # Like the weight, just past a power of two, where the bound is widest.
    assert error_over_bound(in_fixed_point([frozen] * sites, [1025] * sites).mean, [frozen], [1]) < 2**-24


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_zeros_stay_and_variances_do_not_turn_negative(dtype):
    moments = np.array([1, 0, *np.logspace(-25, -7, 5000)], dtype)
    mean = in_fixed_point([moments] * 3, [1, 20, 300]).mean
    assert (mean[1], mean.min()) == (0, 0)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_layer_that_the_arbiter_knows_does_not_show_the_weights(dtype):
    frozen, weights = np.random.default_rng(0).standard_normal(4000).astype(dtype), [412, 877]
    updates = [Update([frozen, np.random.default_rng(weight).random(99)], weight) for weight in weights]
    total = Vector.zeros((scale := scale_for(updates)).lengths)
    for update in updates:
        total.add(scale.encode(update, str(update.weight), no_pause))
    steps, step, _ = scale.decode(total, 2)[0][0]
    exact = [Fraction(x) / step for x in frozen.tolist()]
    residue = [float(found - sum(weights) * x) for found, x in zip(steps.tolist(), exact, strict=True)]
    for weight in weights:
        would_be = [float(round(float(weight * x)) - weight * x) for x in exact]
        assert abs(np.corrcoef(residue, would_be)[0, 1]) < 0.06


def test_nor_do_known_numbers_of_less_than_a_step():
    frozen = np.float32([1, *np.geomspace(1e-11, 1e-9, 20_000)])
    total = in_fixed_point([-frozen] * 2, [412, 877]).sum[1:]
    for part in np.split(np.arange(20_000), 10):  # Without noise there would be a stair for each weight.
        assert abs((total[part] + 1289 * frozen[1:][part]).mean()) < 0.1 * 1536 * 2**-31


def test_the_noise_confirms_no_guess_at_counts():
    frozen = np.random.default_rng(0).standard_normal(1000).astype("f4")
    sums = [in_fixed_point([[frozen, np.array([n, 9]), np.float32([n, 9]), n]]).sum[0] for n in (3, 4)]
    assert np.array_equal(*sums)


def test_a_scale_does_not_suit_integers_once_the_fractional_weight_is_lost():
    updates = [Update(np.arange(3), weight) for weight in (1, 1, 0.5)]
    assert not scale_for(updates).suits(Bounds.of(updates[0]).plus(Bounds.of(updates[1])))
    assert scale_for(updates).suits(Bounds.of(updates[0]).plus(Bounds.of(updates[2])))


@both_ways
@pytest.mark.parametrize("scale", [1e-305, 1e-13, 1e6, 3e307])
@pytest.mark.parametrize("weights", [[1, 2, 3], [0.1, 1e-3, 7.5], [1e-30, 3e-30, 2e-30], [1e30, 10**25, 1]])
def test_float64_keeps_its_precision(summed, scale, weights):
    arrays = list(np.random.default_rng(0).standard_normal((3, 100)) * scale)
    assert error_over_bound(summed(arrays, weights).mean, arrays, weights) < 2**-51


@both_ways
def test_each_array_has_its_own_bound(summed):
    values = [{"tiny": np.float32([1e-13, 3e-13]) * n, "huge": np.float32([1e6, -5e6]) * n} for n in (1, 3)]
    result = summed(values)
    np.testing.assert_allclose(result.mean["tiny"], [2e-13, 6e-13], rtol=2e-7)
    assert (result.mean["huge"].tolist(), result.sum["huge"].tolist()) == ([2e6, -1e7], [4e6, -2e7])


def test_float32_takes_four_bytes_and_small_integers_too():
    value = [np.ones(10, "f4"), np.ones(20, "f2"), np.arange(30), np.ones(40), np.arange(50) << 40, np.array(1.5), 2]
    assert scale_for([Update(value, 1000)] * 3).lengths == Lengths(short=60, long=90, wide=4)


def test_the_order_does_not_matter():
    pairs = [(np.random.default_rng(n).standard_normal(1000) * 10.0**n, 0.3 + n, str(n)) for n in range(4)]
    results = [in_fixed_point(*zip(*order, strict=True)) for order in itertools.permutations(pairs)]
    assert len({each.mean.tobytes() + each.sum.tobytes() for each in results}) == 1


@both_ways
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("weights", [[1, 1, 1], [3, 100_000, 7.0], [10**20, 1, 2]])
def test_integers_are_exact(summed, dtype, weights):
    low, high, chance = np.iinfo(dtype).min, np.iinfo(dtype).max, random.Random(0)
    arrays = [np.array([low, high, 0, chance.randint(low, high)], dtype) for _ in weights]
    result, means = summed(arrays, weights), exact_mean(arrays, weights)
    assert result.sum.tolist() == [each * sum(map(int, weights)) for each in means]
    assert (result.mean.dtype, result.mean.tolist()) == (dtype, list(map(round, means)))
    assert result.sum.dtype == ("i8" if high * sum(weights) < 2**63 else object)


@both_ways
def test_integers_with_fractional_weights_sum_to_floats(summed):
    result = summed([np.array([1, 10, 2**63 - 1]), np.array([4, 20, 2**63 - 1])], [0.25, 0.5])
    assert (result.sum.dtype, result.mean.dtype, result.weight) == ("f8", "i8", 0.75)
    assert result.mean[2] > 2**63 - 2**12
    small = summed([np.array([1, 10]), np.array([4, 20])], [1, 0.5])
    assert (small.sum.tolist(), small.mean.tolist()) == ([3, 20], [2, 13])


@both_ways
def test_numbers_are_exact_whatever_their_size_and_type(summed):
    values = [[10**40, 0, 1e-300, np.float32(0.5), True, 1e308], [1, 0.25, 3e-300, 2, np.int8(2), 1e308]]
    result = summed(values, [3, 1])
    assert result.sum == [3 * 10**40 + 1, 0.25, pytest.approx(6e-300, 1e-15, 0), 3.5, 5, float("inf")]
    assert list(map(type, result.sum)) == [int, float, float, float, int, float]
    assert result.mean == [7.5e39, 0.0625, pytest.approx(1.5e-300, 1e-15, 0), 0.875, 1.25, 1e308]


@both_ways
def test_every_kind_of_array_keeps_its_dtype_and_shape(summed):
    value = {
        "half": np.float16([[60_000, 10_000], [20_000, 30_000]]),
        "complex": np.complex64([1 + 2j, -3j]),
        "one complex": np.array(2 - 1j),
        "flags": np.array([True, False]),
        "count": np.array(7),
        "one": np.float32([[0.1]]),
        "empty": np.zeros((0, 3), "f4"),
        "zeros": np.zeros(3),
        "strided": np.arange(12.0).reshape(3, 4).T[::2],
        "swapped": np.array([1, 2], ">f4"),
    }
    result = summed([value, value], [2, 6])
    for key, array in value.items():
        assert (result.mean[key].dtype.name, result.mean[key].shape) == (array.dtype.name, array.shape)
        np.testing.assert_allclose(result.mean[key], array, rtol=1e-7)
        np.testing.assert_allclose(result.sum[key], 8 * array.astype(complex), rtol=1e-7)


@both_ways
def test_containers_keep_their_shape_and_a_dicts_order_does_not_matter(summed):
    pair = collections.namedtuple("pair", "a b")
    first = collections.OrderedDict([("z", [1, None, pair(2, {})]), (np.int64(3), 4), (np.str_("a"), 5)])
    result = summed([first, {"a": 7, 3: 6, "z": [3, None, (4, {})]}])
    assert list(result.mean.items()) == [("z", [2, None, (3, {})]), (3, 5), ("a", 6)]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "wrap", [float, np.float32, lambda x: np.float16([1, x, 2]), lambda x: np.array([complex(0, x)])]
)
def test_nan_and_infinity_are_named(bad, wrap):
    with pytest.raises(ConfigError, match=r"the value\['layers'\]\[1\] holds NaN or infinity"):
        Update({"layers": [1.0, wrap(bad)]}, 1)


@pytest.mark.parametrize("weight", [0, -1, np.nan, np.inf, None, "3", [1], np.ones(2), 1j, 10**400, 1e-40])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(ConfigError, match="the weight must be a number above 0"):
        Update(1, weight)


@pytest.mark.parametrize("weight", [np.int64(3), np.float32(3), np.array(3), Fraction(3), 3.0])
def test_a_weight_may_be_any_number(weight):
    assert in_fixed_point([2], [weight]).sum == 6


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({"note": "patient 1234"}, r"the value\['note'\] is of type str"),
        (np.array(["patient 1234"]), "an array of str"),
        (np.array([1], object), "an array of object"),
        (np.ma.masked_equal([1, 1234], 1234), "of type MaskedArray"),
        ({(1234, 2): 1}, "a key must be text or a whole number, not tuple"),
        ({2**70: 1}, "up to 64 bits"),
        ({"a": None}, "holds no array"),
    ],
)
def test_what_cannot_be_summed_is_named_without_its_content(value, problem):
    with pytest.raises(EncodingError, match=problem) as caught:
        Update(value, 1)
    assert "1234" not in str(caught.value)


def test_limits_are_stated():
    with pytest.raises(LimitError, match="more than 65,536 arrays and numbers"):
        Update([0.0] * 10**7, 1)
    with pytest.raises(LimitError, match="larger than any float"):
        Update(10**400, 1)
    (endless := []).append(endless)
    with pytest.raises(LimitError, match="holds itself"):
        Update(endless, 1)
    with pytest.raises(LimitError, match="integers may have a weighted sum"):
        in_fixed_point([np.full(200_000, 2**62)] * 2)


def test_a_difference_of_layouts_is_named():
    ours = Update({"a": np.ones((2, 3), "f4"), "b": 1}, 1).layout
    assert Layout.decode(ours.encoded).digest == ours.digest
    for other, difference in [
        ({"a": np.ones((3, 2), "f4"), "b": 1}, "['a'] is float32 of shape (2, 3) here, and float32 of shape (3, 2)"),
        ({"a": np.ones((2, 3)), "b": 1}, "['a'] is float32 of shape (2, 3) here, and float64"),
        ({"a": np.ones((2, 3), "f4"), "b": 1, "c": None}, "['c'] is missing here, and empty"),
        ({"a": np.ones((2, 3), "f4")}, "['b'] is a number here, and missing"),
        ({"a": np.ones((2, 3), "f4"), "b": 1, "c": 1}, "['c'] is missing here, and a number"),
    ]:
        theirs = Update(other, 1).layout
        assert theirs.digest != ours.digest
        assert difference in ours.difference_from(theirs)


def test_a_bound_shows_only_a_power_of_two_and_nothing_of_single_numbers():
    first, second = ({"w": np.float32([x, 0]), "loss": x, "one": np.array([x])} for x in (4.1, 7.9))
    assert Bounds.of(Update(first, 100)) == Bounds.of(Update(second, 65))
    assert len(Bounds.of(Update(first, 1)).wide) == 1


def test_masks_hide_every_number_and_cancel():
    scale = scale_for([update := Update([np.zeros(70_000, "f4"), np.zeros(9), 0], 1)])
    vector, plain = scale.encode(update, "a", no_pause), scale.encode(update, "a", no_pause).parts()
    vector.apply([Mask(bytes(32), True)], no_pause)
    assert len(np.unique(vector.short)) > 69_990
    assert vector.long.all()
    with pytest.raises(CorruptDataError, match="do not cancel"):
        vector.wide(1)
    vector.apply([Mask(bytes(32), False)], no_pause)
    assert all(map(np.array_equal, vector.parts(), plain))


@pytest.mark.parametrize("secret", [bytes(32), b"\xff" * 32])
def test_any_threshold_of_shares_give_the_secret_and_fewer_do_not(secret):
    shares = shamir.split(secret, 3, 5, random.Random(0).randbytes)
    for count in 2, 3, 4:
        for places in itertools.permutations(range(5), count):
            assert (shamir.joiner(places)([shares[place] for place in places]) == secret) == (count >= 3)
