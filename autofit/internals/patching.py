"""Replacing an attribute of MXNet, and putting it back without undoing what other code has put over it.

A replacement that others have wrapped cannot be taken out of their wrapper. So what is installed is a copy that can be
switched off in place, which costs no extra call while it is on.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from dataclasses import dataclass
from typing import Any, Callable, Iterator

_INHERITED = object()


@dataclass
class _Patch:
    installed: Any
    beneath: Any
    is_active: bool = True


_patches: dict[tuple[int, str], list[_Patch]] = {}  # of each attribute, for as long as one of them is active
_lock = threading.RLock()


@functools.lru_cache(maxsize=None)
def _passing_code(cells: int) -> types.CodeType:
    """A function's new code must have as many free variables as its old."""
    names = "".join(f"cell{at}, " for at in range(cells))
    return eval(f"lambda {names}: lambda *args, _original_, **kwargs: (({names}), _original_(*args, **kwargs))[1]")(
        *range(cells)
    ).__code__


def _switchable_function(function: Any, original: Any) -> tuple[Any, Callable[[], None]]:
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))

    def switch_off() -> None:
        copy.__kwdefaults__ = {**(copy.__kwdefaults__ or {}), "_original_": original}
        copy.__code__ = _passing_code(len(copy.__closure__ or ()))

    return copy, switch_off


def _switchable_class(kind: type, original: Any) -> tuple[Any, Callable[[], None]]:
    """Living instances, and classes that others have derived from it, keep their methods."""
    copy: Any = types.new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(__slots__=()))
    copy.__module__, copy.__qualname__, copy.__doc__ = kind.__module__, kind.__qualname__, kind.__doc__

    def create(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is copy:
            return original(*args, **kwargs)
        inherited: Any = super(copy, cls).__new__
        return inherited(cls) if inherited is object.__new__ else inherited(cls, *args, **kwargs)

    return copy, lambda: setattr(copy, "__new__", staticmethod(create))


def _switchable(replacement: Any, original: Any) -> tuple[Any, Callable[[], None]]:
    """What to install, and what makes that a pass-through. Any other object is installed as it is, and stays so."""
    if isinstance(replacement, types.FunctionType):
        return _switchable_function(replacement, original)
    if isinstance(replacement, type):
        return _switchable_class(replacement, original)
    if isinstance(replacement, (types.MethodType, functools.partial)):
        copy: Any = functools.partial(replacement)
        return copy, lambda: copy.__setstate__((original, (), {}, None))
    return replacement, lambda: None


def _stored(owner: Any, name: str) -> Any:
    """The attribute as its owner holds it, so that a static method stays one and an inherited one is not copied."""
    is_slot = hasattr(getattr(type(owner), name, None), "__set__")
    return getattr(owner, name, _INHERITED) if is_slot else vars(owner).get(name, _INHERITED)


def _unwind(owner: Any, name: str, patches: list[_Patch]) -> None:
    for patch in patches[::-1]:
        if not patch.is_active and _stored(owner, name) is patch.installed:
            patches[:] = [each for each in patches if each is not patch]
            if patch.beneath is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, patch.beneath)


@contextlib.contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces `owner.name` with (a copy of) `wrap(owner.name)`. Patches may end in any order."""
    key = id(owner), name
    with _lock:
        original = getattr(owner, name)
        installed, switch_off = _switchable(wrap(original), original)
        patch = _Patch(installed, _stored(owner, name))
        setattr(owner, name, installed)
        patches = _patches.setdefault(key, [])
        patches.append(patch)
    try:
        yield
    finally:
        with _lock:
            patch.is_active = False
            switch_off()
            _unwind(owner, name, patches)
            if not any(each.is_active for each in patches):
                del _patches[key]
