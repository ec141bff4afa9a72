"""jax's arrays, sent and summed. `test_jax` runs these."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from federation import CorruptDataError, UnsafePayloadError, needs
from federation.codec.libraries.jax import build_array, build_key_dtype, build_keys, build_scalar_type
from federation.errors import EncodingError
from federation.sums.layout import take_apart
from federation.testing import parties
from tests.codec.helpers import Call, encoded, likeness, round_trip

NAMED = {each for each in vars(jnp).values() if type(each) is type(jnp.float32)}
TYPES = {each for each in NAMED if "float6_" not in each.__name__ and "complex32" not in each.__name__}
"""jax makes no arrays of those."""


def described(array):
    return type(array), array.dtype, array.weak_type, array.shape, np.asarray(array).tobytes()


@pytest.mark.parametrize("kind", sorted(TYPES, key=str), ids=lambda kind: kind.__name__)
def test_every_dtype_arrives_even_if_64_bits_are_off_here(kind):
    with jax.enable_x64(True):
        array = jax.device_put(np.array([[1, 2, 3], [4, 5, 6]]).astype(kind.dtype))
    received, received_kind = round_trip([array, kind])
    assert (described(received), received_kind) == (described(array), kind)
    assert likeness(received) == likeness(array)


def test_a_weak_type_stays_weak():
    weak, strong = round_trip(value := [jnp.asarray(2.0), jnp.float32(2)])
    halves = jnp.ones(2, jnp.bfloat16)
    assert ((weak * halves).dtype, (strong * halves).dtype) == (jnp.bfloat16, jnp.float32)
    assert likeness(value[0]) != likeness(value[1])


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_keys_give_the_same_numbers(generator):
    keys = jax.random.wrap_key_data(np.uint32(np.arange(8)).reshape(-1, 4 if "rbg" in generator else 2), impl=generator)
    received, dtype = round_trip(value := [keys, keys.dtype])
    assert (type(received), received.dtype, dtype, received.shape) == (type(keys), keys.dtype, keys.dtype, keys.shape)
    assert jax.random.bits(received[1]) == jax.random.bits(keys[1])
    assert (needs(value).allow, needs(value).code) == ([], [])


def test_no_numpy_array_of_the_value_can_change_it():
    array = jnp.zeros(1024)
    received, numbers = round_trip([array, np.asarray(array)])
    numbers[:] = 1
    assert not np.asarray(received).any()


def test_an_array_with_no_numbers_fails_at_the_sender():
    with pytest.raises(EncodingError, match="while it is traced"):
        jax.jit(encoded)(1.0)
    (array := jnp.ones(2)).delete()
    with pytest.raises(EncodingError, match="deleted"):
        encoded(array)


@pytest.mark.parametrize(
    "forged",
    [
        *(Call(build_array, np.zeros(2, dtype), False) for dtype in ("O", ">f4", "V2", "U1", "i4,i4", "m8[s]", "g")),
        Call(build_array, range(9), False),
        Call(build_keys, jnp.zeros(3, jnp.uint32), "threefry2x32"),
        Call(build_keys, jnp.zeros(2), "threefry2x32"),
        Call(build_key_dtype, "none"),
    ],
)
def test_forged_ones_are_refused(forged):
    stream = encoded(forged)
    with pytest.raises(CorruptDataError):
        stream.decoded()


def test_a_scalar_type_can_be_called_only_if_it_is_allowed():
    with pytest.raises(UnsafePayloadError, match=r"jax\.numpy\.float32, which is not allowed"):
        round_trip(Call(jnp.float32, 1.5))
    assert round_trip(Call(jnp.float32, 1.5), allow={"jax.numpy.float32"}) == 1.5


def test_only_a_scalar_type_comes_by_its_name():
    with pytest.raises(UnsafePayloadError, match="jax.numpy.load"):
        round_trip(Call(build_scalar_type, "load"))


@pytest.mark.parametrize("masked", [True, False])
def test_a_sum_takes_them_and_ml_dtypes_floats(masked):
    def value(x):
        narrow = np.full(2, x, jnp.float8_e4m3fn)
        return [jnp.full(2, x, jnp.bfloat16), jnp.full(2, x), np.full(2, x, jnp.bfloat16), narrow, narrow[0]]

    options = {"masked": masked, "timeout": 60}
    with parties("arbiter", "site", "site", "site") as (arbiter, *sites), ThreadPoolExecutor(3) as threads:
        for site, x in zip(sites, (1.0, 2.0, 6.0), strict=True):
            threads.submit(site.contribute, value(x), "update", 0, arbiter.party, **options)
        result = arbiter.aggregate("update", 0, arbiter.parties(), **options)
    *arrays, number = result.mean
    assert [each.dtype.name for each in arrays] == ["bfloat16", "float32", "bfloat16", "float8_e4m3fn"]
    assert ([each.tolist() for each in arrays], number) == ([[3, 3]] * 4, 3)
    assert (result.sum[0].dtype, result.sum[0].tolist()) == (np.float32, [9, 9])


def test_a_sum_refuses_keys_and_narrow_integers():
    for value, name in (jax.random.key(0), "key<fry>"), (np.ones(2, jnp.int4), "int4"):
        with pytest.raises(EncodingError, match=f"is an array of {name}; a sum takes"):
            take_apart({"w": value})
