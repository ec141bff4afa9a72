"""numpy's random generators, from their own pickles. numpy itself would take a position outside the state's array."""

from typing import Any

import numpy as np
from numpy.random import BitGenerator, Generator, RandomState, SeedSequence
from numpy.random.bit_generator import SeedlessSeedSequence

from federation.codec.libraries import require

_KINDS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_LAST_POSITIONS = {"pos": 624, "buffer_pos": 4}
_MAX_POOL_WORDS = 1024
_PICKLES_SEEDS = np.lib.NumpyVersion(np.__version__) >= "2.0.0"

# These stand for the classes, which a pickle only passes to the functions below.
MT19937, PCG64, PCG64DXSM, Philox, SFC64 = _KINDS
SEEDS, SEEDLESS = "SeedSequence", "SeedlessSeedSequence"


def build_bits(kind: Any) -> BitGenerator:
    """numpy 1 names the kind. The class itself comes where the party file allows it."""
    name = kind.__name__ if isinstance(kind, type) else kind
    require(type(name) is str and name in _KINDS, "random generator")
    bits: BitGenerator = getattr(np.random, name)()
    return bits


def build_generator(bits: Any, _constructor: Any = None) -> Generator:
    return Generator(bits if isinstance(bits, BitGenerator) else build_bits(bits))


def build_random_state(bits: Any, _constructor: Any = None) -> RandomState:
    return RandomState(bits if isinstance(bits, BitGenerator) else build_bits(bits))


def build_seeds(_kind: Any, _checksum: Any, state: None) -> SeedSequence:
    require(state is None, "seed sequence")
    return SeedSequence(0)


def build_seedless(*_: Any) -> SeedlessSeedSequence:
    return SeedlessSeedSequence()


def set_seeds(seeds: Any, state: Any) -> None:
    entropy, spawned, _, pool_size, spawn_key = state[:5]
    words = entropy.tolist() if type(entropy) is np.ndarray else entropy
    words = words if type(words) in (list, tuple) else [words]
    require(type(spawn_key) is tuple, "seed sequence")
    require(all(isinstance(each, int | np.integer) for each in (*words, *spawn_key)), "seed sequence")
    require(type(pool_size) is type(spawned) is int and pool_size <= _MAX_POOL_WORDS, "seed sequence")
    seeds.__init__(entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=spawned)


def set_bits(bits: Any, state: Any) -> None:
    state, *seeds = state if type(state) is tuple else (state,)
    _check_like(bits.state, state)
    require(all(type(each) in (SeedSequence, SeedlessSeedSequence, type(None)) for each in seeds), "seed sequence")
    if seeds and not _PICKLES_SEEDS and type(seeds[0]) is SeedSequence:
        bits.__init__(*seeds)
    bits.__setstate__((state, *seeds) if seeds and _PICKLES_SEEDS else state)


def set_generator(generator: Generator, state: Any) -> None:
    set_bits(generator.bit_generator, state)


def set_random_state(generator: RandomState, state: Any) -> None:
    _check_like(generator.get_state(legacy=False), state)
    generator.set_state(state)


def _check_like(ours: Any, theirs: Any) -> None:
    require(type(theirs) is type(ours), "random generator")
    if type(ours) is np.ndarray:
        require((theirs.dtype, theirs.shape) == (ours.dtype, ours.shape), "random generator")
    elif type(ours) is dict:
        require(theirs.keys() == ours.keys(), "random generator")
        for key, part in ours.items():
            _check_like(part, theirs[key])
            require(key not in _LAST_POSITIONS or 0 <= theirs[key] <= _LAST_POSITIONS[key], "random generator")
