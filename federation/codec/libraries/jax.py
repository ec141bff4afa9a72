"""jax's arrays, as numpy arrays. They arrive on the default device."""

from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from federation.codec.libraries import Reducer, require
from federation.codec.libraries.numpy import Array, Dtype
from federation.codec.policy import not_found
from federation.errors import EncodingError

_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


def reducer_for(kind: type) -> Reducer | None:
    if issubclass(kind, jax.core.Tracer):
        return _refuse_tracer
    if issubclass(kind, jax.Array):
        return _reduce_array
    return _reduce_key_dtype if getattr(kind, "type", None) is jax.dtypes.prng_key else None


def reduce_class(kind: type) -> Any:
    """`jax.numpy.float32` and its like."""
    if type(kind) is type(jnp.float32) and getattr(jnp, kind.__name__, None) is kind:
        return build_scalar_type, (kind.__name__,)
    return NotImplemented


def _refuse_tracer(_: object) -> Any:
    raise EncodingError("a jax array has no numbers while it is traced; send it outside of jit, grad and vmap")


def _reduce_array(array: Any) -> Any:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return build_keys, (jax.random.key_data(array), _generator_of(array))
    # A view of its own, or the value's other references to those numbers would arrive as a way to change them.
    return build_array, (np.asarray(array).view(), bool(array.weak_type))


def _reduce_key_dtype(dtype: Any) -> Any:
    return build_key_dtype, (_generator_of(jax.random.key(0, impl=dtype._impl)),)


def _generator_of(keys: Any) -> str:
    if not isinstance(name := jax.random.key_impl(keys), str):
        raise EncodingError("these jax keys are for a generator of your own; send their jax.random.key_data")
    return name


def build_array(numbers: Array, is_weak: bool) -> Any:
    require(type(numbers) is np.ndarray and type(is_weak) is bool and _is_numeric(numbers.dtype), "jax array")
    with _enable_x64(True):  # Or jax would cut 64-bit numbers short, without a word.
        array = jax.device_put(numbers)
        if is_weak:  # jax's own pickle just marks the array, after which jit takes strong ones for weak too.
            array = jax.lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
    return array


def _is_numeric(dtype: Dtype) -> bool:
    return dtype.isnative and (dtype == np.bool_ or bool(jnp.issubdtype(dtype, np.number)))


def build_keys(bits: jax.Array, generator: str) -> Any:
    require(isinstance(bits, jax.Array) and bits.dtype == np.uint32 and type(generator) is str, "jax key")
    return jax.random.wrap_key_data(bits, impl=generator)


def build_key_dtype(generator: str) -> Any:
    require(type(generator) is str, "jax key")
    return jax.random.key(0, impl=generator).dtype


def build_scalar_type(name: str) -> Any:
    require(type(name) is str, "dtype")
    if type(kind := vars(jnp).get(name)) is not type(jnp.float32):
        raise not_found("jax.numpy", name)
    return kind
