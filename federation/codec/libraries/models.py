"""The parts of fitted models that a preset lets in only with checks."""

from functools import partial
from pkgutil import resolve_name
from typing import Any

from federation.codec.policy import not_allowed


class XGBoostBooster:
    """An empty one. A booster's own constructor would read whatever file it was told to."""

    real = "xgboost:Booster"

    def __new__(cls) -> Any:
        return object.__new__(resolve_name(cls.real))


class LightGBMBooster(XGBoostBooster):
    real = "lightgbm:Booster"


def set_booster(booster: Any, state: Any) -> None:
    booster.__setstate__(state)


def build_partial(function: Any) -> partial[Any]:
    """Gradient boosting with categorical features holds one, of this function alone."""
    if function is not resolve_name("sklearn.utils:check_array"):
        raise not_allowed("functools", "partial")
    return partial(function)


def set_partial(call: Any, state: Any) -> None:
    function, arguments, keywords, attributes = state
    if function is not call.func or arguments or attributes:
        raise not_allowed("functools", "partial")
    call.keywords.update(keywords or {})
