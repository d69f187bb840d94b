"""Classes that travel by value, as those of a script do, and come back as themselves.

Sent back by value, such a class would have its methods replaced by copies. So it goes to a worker
with a key, and only the key comes back.
"""

import os
import weakref
from collections.abc import Callable
from typing import Any

Reducer = Callable[[type], Any]

_keys_sent: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes_sent: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_keys_received: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_made_here: weakref.WeakSet[type] = weakref.WeakSet()


def reduce_for_worker(cls: type, reducer: Reducer) -> Any:
    reduced = reducer(cls)
    if reduced is NotImplemented or len(reduced) == 2:  # It has no state, so it goes by name.
        return reduced
    key = _keys_sent.setdefault(cls, os.urandom(16).hex())
    _classes_sent[key] = cls
    make, arguments, *rest = reduced
    return _receive, (key, make, arguments), *rest


def reduce_for_parent(cls: type, reducer: Reducer) -> Any:
    # The parent may have dropped its copy of a class that was made here.
    if cls in _keys_received and cls not in _made_here:
        return _find, (_keys_received[cls],)
    _made_here.add(cls)
    return reducer(cls)


def _receive(key: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    cls = make(*arguments)
    _keys_received[cls] = key
    return cls


def _find(key: str) -> type:
    return _classes_sent[key]
