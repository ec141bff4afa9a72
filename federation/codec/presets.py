"""The names that fitted models need. docs/decoding.md says what each preset exposes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

_SKLEARN_MODULES = """
    _loss._loss _loss.link _loss.loss calibration cluster._birch cluster._bisect_k_means compose._column_transformer
    ensemble._hist_gradient_boosting.binning ensemble._hist_gradient_boosting.predictor gaussian_process._gpc
    gaussian_process.kernels linear_model._sgd_fast metrics._dist_metrics metrics._scorer model_selection._split
    multiclass neighbors._ball_tree neighbors._kd_tree neural_network._stochastic_optimizers tree._tree utils._bunch
    utils._metadata_requests
"""
"""Their classes are parts of models."""
_SKLEARN_PARAMETERS = """
    numpy.mean scipy._lib.array_api_compat.numpy._aliases.asarray scipy.interpolate._bsplines.BSpline
    sklearn.cluster._kmeans._kmeans_single_elkan sklearn.cluster._kmeans._kmeans_single_lloyd
    sklearn.feature_selection._mutual_info.mutual_info_classif
    sklearn.feature_selection._mutual_info.mutual_info_regression
    sklearn.feature_selection._univariate_selection.chi2 sklearn.feature_selection._univariate_selection.f_classif
    sklearn.feature_selection._univariate_selection.f_regression sklearn.utils.validation.check_array
"""


def _name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def _classes_of(module: str) -> Iterator[str]:
    """With the functions through which Cython pickles them."""
    with suppress(ImportError):  # Private modules come and go.
        for name, each in vars(import_module(module)).items():
            is_part = isinstance(each, type) or name == "newObj" or name.startswith("__pyx_unpickle_")
            if is_part and each.__module__ == module:
                yield _name(each)


def _sklearn() -> Iterator[str]:
    import numpy as np
    from sklearn import metrics
    from sklearn.experimental import enable_halving_search_cv, enable_iterative_imputer  # noqa: F401
    from sklearn.utils import all_estimators

    yield from (_name(estimator) for _, estimator in all_estimators())
    for module in _SKLEARN_MODULES.split():
        yield from _classes_of(f"sklearn.{module}")
    yield from (_name(metrics.get_scorer(scorer)._score_func) for scorer in metrics.get_scorer_names())
    yield from (_name(np.dtype(code).type) for code in "?bhilBHILefd")
    yield from _SKLEARN_PARAMETERS.split()


def _xgboost() -> Iterator[str]:
    models = "XGBClassifier XGBModel XGBRanker XGBRegressor XGBRFClassifier XGBRFRegressor"
    yield from (f"xgboost.sklearn.{model}" for model in models.split())
    yield from ("xgboost.callback.EarlyStopping", "xgboost.callback.EvaluationMonitor")


def _lightgbm() -> Iterator[str]:
    yield from (f"lightgbm.sklearn.LGBM{model}" for model in ("Classifier", "Model", "Ranker", "Regressor"))
    yield "sklearn.preprocessing._label.LabelEncoder"


PRESETS: dict[str, Callable[[], Iterator[str]]] = {
    "preset:sklearn": _sklearn,
    "preset:xgboost": _xgboost,
    "preset:lightgbm": _lightgbm,
}


@cache
def names_in(preset: str) -> frozenset[str]:
    try:
        return frozenset(PRESETS[preset]())
    except ImportError:
        return frozenset()


def preset_for(name: str) -> str | None:
    """The one of that name's package. It imports nothing, and so cannot say whether the preset has the name."""
    preset = f"preset:{name.partition('.')[0]}"
    return preset if preset in PRESETS else None
