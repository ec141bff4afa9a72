"""Writes an object as a pickle followed by its buffers, which are never copied whole."""

import pickle
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from types import FunctionType
from typing import Any

from federation.codec.bulk import as_bulk
from federation.codec.contents import Contents
from federation.codec.instances import reduce_instance, reduce_member, unnamed_class
from federation.codec.layout import Pickled, StreamWriter
from federation.codec.libraries import Reducer, library_reducer, memo
from federation.codec.shipping import needs_cloudpickle, reduce_definition, reduce_opaque, with_callable_class
from federation.errors import EncodingError, FederationError


def write_object(value: Any, stream: StreamWriter, reduce_first: Reducer | None = None) -> Pickled:
    start = stream.begin()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(stream, 5, buffer_callback=buffers.append)
    pickler.reduce_first, pickler.classes = reduce_first, set()
    outer = memo.set({Contents: stream.contents})
    try:
        pickler.dump(value)
    except FederationError:
        raise
    except RecursionError:
        raise EncodingError(
            "the value cannot be pickled: it is nested too deeply for Python's recursion limit"
        ) from None
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise EncodingError(f"the value cannot be pickled: {error}") from error
    finally:
        memo.reset(outer)
    pickle_span, buffer_spans = (start, stream.position - start), []
    if bulks := list(map(as_bulk, buffers)):
        stream.expect(sum(bulk.at_least for bulk in bulks))
    for bulk in bulks:
        start = stream.begin()
        bulk.write(stream)
        buffer_spans.append(stream.since(start))
    return Pickled(pickle_span, buffer_spans, tuple(sorted(pickler.classes)))


class _Pickler(pickle.Pickler):
    reduce_first: Reducer | None
    classes: set[str]

    def reducer_override(self, obj: Any) -> Any:
        reducer = _reducer_for(type(obj))
        if reducer and (reduced := reducer(obj)) is not NotImplemented:
            return reduced
        if reducer is reduce_definition:
            return NotImplemented
        if self.reduce_first and (reduced := self.reduce_first(obj)) is not NotImplemented:
            return reduced
        if name := unnamed_class(obj, reduced := reduce_instance(obj)):
            self.classes.add(name)
        return with_callable_class(reduced)


def _find_reducer(kind: type) -> Reducer | None:
    if kind is FunctionType or issubclass(kind, type):
        return reduce_definition
    if issubclass(kind, Enum):
        return reduce_member
    return reduce_opaque if needs_cloudpickle(kind) else library_reducer(kind)


_reducer_for: Callable[[type], Reducer | None] = lru_cache(1024)(_find_reducer)
