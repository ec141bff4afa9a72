"""What any peer may name in a pickle. These names are wire format: add to them, but never rename one.

Each is safe to call with any arguments. None is a general constructor such as `list`, `bytearray` or
`numpy.ndarray`, which would allocate or dereference whatever it was told to.
"""

from typing import NamedTuple

Name = tuple[str, str]
"""A module, and a qualified name in it."""


def _names(module: str, names: str) -> set[Name]:
    return {(module, name) for name in names.split()}


def _constructors(library: str, kinds: str) -> set[Name]:
    return {(f"federation.codec.libraries.{library}", f"build_{kind}") for kind in kinds.split()}


CONTAINERS = frozenset(_constructors("python", "counter default_dict deque ordered_dict"))
"""A pickle fills these after it has built them."""

SIMPLE = CONTAINERS.union(
    _names("builtins", "complex"),
    _names("datetime", "date datetime time timedelta timezone"),
    _names("decimal", "Decimal"),
    _constructors("python", "fraction frozen_dict party uuid zone"),
    _constructors("numpy", "array dtype object_array scalar struct_dtype subarray_dtype text_scalar"),
)
"""Storing an item in one of these, or using it as an index, can do no more than change data."""

CLASSES = frozenset(_constructors("pydantic", "model"))
"""Each takes a class that the policy has let in, and gives a subclass for the pickle to call."""

REHEARSED = CLASSES.union(
    _names("builtins", "Ellipsis range slice"),
    _constructors("numpy", "item masked_array masked_constant record_array scalar_type string_array string_dtype view"),
    _constructors("ml_dtypes", "dtype"),
    _constructors("jax", "array key_dtype keys scalar_type"),
    _constructors("generics", "alias"),
    _names("federation.files", "build_files"),
    _constructors("arrow", "array batch chunked_array field scalar schema table type"),
    _constructors("scipy", "compressed coordinates diagonals"),
    _constructors("torch", "constant device dtype meta_tensor mkldnn_tensor parameter size sparse_tensor tensor"),
    _constructors("torch_nested", "jagged nested"),
    _constructors("torch_quantized", "packed_cell packed_linear quantized"),
    _constructors("pandas", "frame index multi_index range_index series"),
    _constructors("pandas_arrays", "arrow categorical intervals masked periods sparse strings times wrapped"),
    _constructors("pandas_scalars", "dtype interval missing offset period timedelta timestamp"),
)
"""A pickle that names one of these must first show, in a rehearsal, that it leaves what it builds alone."""

BUILT_IN = SIMPLE | REHEARSED


class Checked(NamedTuple):
    """How to read a library's own pickle of a class, with checks in place of the class's own constructor."""

    library: str
    build: str = ""
    """What a peer gets in place of the name."""
    set_state: str = ""
    preset: str = ""
    """Without this one, the name is refused."""


_BIT_GENERATORS = ["_mt19937.MT19937", "_pcg64.PCG64", "_pcg64.PCG64DXSM", "_philox.Philox", "_sfc64.SFC64"]
_RANDOM = {
    **{name: (name.partition(".")[2], "set_bits") for name in _BIT_GENERATORS},
    "_pickle.__bit_generator_ctor": ("build_bits", ""),
    "_pickle.__generator_ctor": ("build_generator", ""),
    "_pickle.__randomstate_ctor": ("build_random_state", ""),
    "_generator.Generator": ("", "set_generator"),
    "mtrand.RandomState": ("", "set_random_state"),
    "bit_generator.SeedSequence": ("SEEDS", "set_seeds"),
    "bit_generator.SeedlessSeedSequence": ("SEEDLESS", ""),
    "bit_generator.__pyx_unpickle_SeedSequence": ("build_seeds", ""),
    "bit_generator.__pyx_unpickle_SeedlessSeedSequence": ("build_seedless", ""),
}

CHECKED = {
    **{f"numpy.random.{name}": Checked("numpy_random", *functions) for name, functions in _RANDOM.items()},
    **{
        f"{module}.{name}": Checked("python", name)
        for module in ("pathlib", "pathlib._local")
        for name in ("PurePosixPath", "PureWindowsPath")
    },
    "types.SimpleNamespace": Checked("python", "empty_namespace", "set_namespace"),
    "polars.dataframe.frame.DataFrame": Checked("polars", "EmptyFrame", "set_columns"),
    "polars.series.series.Series": Checked("polars", "EmptySeries", "set_columns"),
    "functools.partial": Checked("models", "build_partial", "set_partial", "preset:sklearn"),
    "xgboost.core.Booster": Checked("models", "XGBoostBooster", "set_booster", "preset:xgboost"),
    "lightgbm.basic.Booster": Checked("models", "LightGBMBooster", "set_booster", "preset:lightgbm"),
}
"""These are rehearsed too."""
