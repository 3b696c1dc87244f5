import contextlib
import functools
import itertools
import sys
from types import SimpleNamespace

import pytest

from autofit.internals.patching import patched


def adding(tag):
    return lambda original: lambda *args, **kwargs: original(*args, **kwargs) + tag


def module():
    return SimpleNamespace(f=lambda text="", *, end="": text + end)


def test_the_original_comes_back_after_an_error():
    owner = module()
    original = owner.f
    with pytest.raises(KeyError), patched(owner, "f", adding("a")):
        assert owner.f("x", end="y") == "xya"
        raise KeyError
    assert owner.f is original


def test_a_replacement_is_called_directly_and_keeps_its_signature():
    def replacement(a, b=2, *, c=3):
        """Its help."""
        return sys._getframe(1), a + b + c

    owner, replacement.mark = module(), 1
    with patched(owner, "f", lambda _: replacement):
        assert owner.f(1) == (sys._getframe(), 6)
        assert (owner.f.__name__, owner.f.__doc__, owner.f.mark) == ("replacement", "Its help.", 1)
    assert replacement(1)[1] == 6


class Constant:
    def method(self, *args, **kwargs):
        return "ours"


@pytest.mark.parametrize(
    "wrap",
    [
        adding("ours"),
        lambda _: lambda *args, **kwargs: "ours",
        lambda _: Constant().method,
        lambda _: functools.partial(Constant.method, None),
    ],
)
def test_a_later_patch_stays_and_ours_passes_through(wrap):
    owner = module()
    with patched(owner, "f", wrap):
        owner.f = theirs = adding(" theirs")(owner.f)
        assert owner.f() == "ours theirs"
    assert owner.f is theirs and owner.f("x", end="y") == "xy theirs"
    with patched(owner, "f", adding(" again")):
        assert owner.f() == " theirs again"
    assert owner.f is theirs


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_our_patches_end_in_any_order(order):
    owner, stacks = module(), {tag: contextlib.ExitStack() for tag in "abc"}
    original = owner.f
    for tag, stack in stacks.items():
        stack.enter_context(patched(owner, "f", adding(tag)))
    for tag in order:
        stacks.pop(tag).close()
        assert owner.f() == "".join(stacks)
    assert owner.f is original


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_inherited_attribute_is_inherited_again(order):
    class Base:
        def f(self):
            return ""

    class Child(Base):
        pass

    stacks = [contextlib.ExitStack(), contextlib.ExitStack()]
    for stack, owner, tag in zip(stacks, (Base, Child), "bc"):
        stack.enter_context(patched(owner, "f", adding(tag)))
    assert (Base().f(), Child().f()) == ("b", "bc")
    stacks[order[0]].close()
    assert Child().f() == "bc"[order[1]]
    stacks[order[1]].close()
    assert "f" not in vars(Child) and Child().f() == ""


def test_static_methods_slots_and_plain_values_come_back():
    class Owner:
        __slots__ = ("value",)
        f = staticmethod(lambda: "static")

    owner, value = Owner(), object()
    owner.value = 1
    with patched(Owner, "f", adding("!")), patched(owner, "value", lambda _: value):
        assert Owner.f() == "static!" and owner.value is value
    assert (owner.f(), owner.value) == ("static", 1)


class Plain:
    def __init__(self, size):
        self.size = size


class Doubled(Plain):
    def __init__(self, size):
        super().__init__(2 * size)


def test_a_class_that_others_wrap_makes_the_original_again():
    owner = SimpleNamespace(Kind=Plain)
    with patched(owner, "Kind", lambda _: Doubled):
        ours = owner.Kind
        made = ours(1)
        assert isinstance(made, Doubled) and isinstance(made, owner.Kind) and made.size == 2

        class Derived(ours):
            pass

        owner.Kind = lambda size: ours(size + 1)
    assert type(owner.Kind(1)) is Plain and owner.Kind(1).size == 2
    assert type(Derived(1)) is Derived and Doubled(1).size == 2


def test_a_class_comes_back():
    owner = SimpleNamespace(Kind=Plain)
    with patched(owner, "Kind", lambda _: Doubled):
        pass
    assert owner.Kind is Plain
