"""Entries for `serialization.allow` that give a peer everything. No such list can be complete."""

import re

_RISKS = {
    "run any code": r"""
        (builtins|__builtin__)\.(eval|exec|compile|__import__|getattr|setattr|delattr|globals|locals|vars|type|map
            |filter|iter|breakpoint|help|super)
        | (os|posix|nt|subprocess|sys|runpy|importlib|pkgutil|pydoc|code|codeop|pdb|bdb|timeit|cProfile|profile
            |trace|pty|_?ctypes|cffi|gc|inspect|multiprocessing|threading|_thread|asyncio|concurrent|webbrowser|pip
            |venv|_?operator|_?pickle|cloudpickle|dill|marshal|shelve|joblib|yaml|copyreg)\..+
        | _?functools\.(partial|partialmethod|reduce) | types\.(CodeType|FunctionType|LambdaType|MethodType|ModuleType)
        | logging\.config\..+ | typing\.(get_type_hints|ForwardRef)
        | (numpy|torch|pandas)(\.\w+)*\.(load|_load_from_bytes|read_pickle|eval|runstring|load_library)
    """,
    "read and write this process's memory": r"""
        numpy(\.\w+)*\.(ndarray|_reconstruct|scalar|as_strided|recarray|matrix|chararray)
    """,
    "reach this user's files or the network": r"""
        (builtins|_?io|codecs|gzip|bz2|lzma)\.(open|FileIO) | logging\.(handlers\..+|FileHandler)
        | (shutil|tempfile|tarfile|zipfile|_?sqlite3|_?socket|urllib\.request|http|requests|smtplib|ftplib)\..+
        | (numpy|pandas)(\.\w+)*\.(memmap|fromfile|loadtxt|genfromtxt|save\w*|read_\w+)
    """,
}
_HARMLESS = {"os.stat_result", "os.terminal_size", "http.HTTPStatus", "http.HTTPMethod"}


def risk_of(name: str) -> str | None:
    """What a peer can do with it, if that is known to be too much."""
    found = (risk for risk, names in _RISKS.items() if re.fullmatch(names, name, re.VERBOSE))
    return None if name in _HARMLESS else next(found, None)
