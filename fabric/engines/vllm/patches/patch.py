"""What a patch relies on in vLLM, and how that is compared with the vLLM that is installed."""

import dis
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvfabric.base.errors import describe
from kvfabric.engines.vllm.patches.versions import OLDEST, Release, has_release

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


class Needs:
    """Lists what we use of one of vLLM's modules or classes, named as `module` or `module:Class`.

    `names` are its attributes, with spaces between them. Each of the `calls` is written like
    `free(blocks, first=)`: the function's parameters begin with those, and one with `=` has a
    default. It may have gained further optional ones, unless we take its place and so need it to
    be `exact`. Releases before `since` are not asked for any of this.
    """

    def __init__(
        self,
        owner: str,
        names: str = "",
        calls: Sequence[str] = (),
        *,
        exact: bool = False,
        since: Release = OLDEST,
    ) -> None:
        self.owner = owner
        self.names = names.split()
        self.calls = calls
        self._is_exact = exact
        self._since = since

    def misfits(self) -> Iterator[str]:
        """Say in what ways the installed vLLM differs."""
        if not has_release(self._since):
            return
        path = self.owner.replace(":", ".")
        try:
            owner = pkgutil.resolve_name(self.owner)
        except (ImportError, AttributeError) as error:
            yield f"{path} cannot be imported ({describe(error)})"
            return
        for name in self.names:
            if not _has_attribute(owner, name):
                yield f"{path}.{name} is gone"
        for call in self.calls:
            name, _, parameters = call.removeprefix("async ").removesuffix(")").partition("(")
            function: Any = getattr(owner, name, None)
            wanted, is_async = parameters.replace(",", " ").split(), call.startswith("async ")
            if not callable(function):
                yield f"{path}.{name} is gone"
            elif inspect.iscoroutinefunction(function) != is_async:
                yield f"{path}.{name} is {'no longer' if is_async else 'now'} async"
            elif not self._fits(_parameters_of(function), wanted):
                found = ", ".join(map(_written, _parameters_of(function)))
                yield f"{path}.{name} takes ({found}), and not ({', '.join(wanted)})"

    def _fits(self, found: list[inspect.Parameter], wanted: list[str]) -> bool:
        if len(found) < len(wanted):
            return False
        for parameter, written in zip(found, wanted, strict=False):
            if written not in (parameter.name, _written(parameter)):
                return False
            if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
                return False
        further = found[len(wanted) :]
        if self._is_exact:
            return not further
        return all(each.default is not each.empty for each in further)


@dataclass(frozen=True)
class Patch:
    """One purpose for which we reach into vLLM. It is applied whole, or not at all."""

    name: str
    needs: Sequence[Needs]
    loss: str
    """What happens without it."""
    is_guard: bool
    """Without a guard, answers may be wrong. Any other patch is a convenience."""
    apply: Callable[[], None] = lambda: None
    """Wraps vLLM's classes. It is called at most once in a process."""

    def misfits(self) -> list[str]:
        """Say in what ways the installed vLLM differs from what the patch needs."""
        return [misfit for needs in self.needs for misfit in needs.misfits()]


def _parameters_of(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.name != "self" and each.kind not in _VARIADIC]


def _written(parameter: inspect.Parameter) -> str:
    return parameter.name + ("" if parameter.default is parameter.empty else "=")


def _has_attribute(owner: Any, name: str) -> bool:
    """No instance exists yet, so also look at a class's fields and at what its methods assign."""
    if hasattr(owner, name):
        return True
    for each in getattr(owner, "__mro__", ()):
        if name in inspect.get_annotations(each):
            return True
        methods = filter(inspect.isfunction, vars(each).values())
        if any(_assigns(inspect.unwrap(method), name) for method in methods):
            return True
    return False


def _assigns(method: Any, name: str) -> bool:
    if not inspect.isfunction(method) or name not in method.__code__.co_names:
        return False
    steps = dis.get_instructions(method)
    return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)
