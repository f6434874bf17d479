"""JSON values that cannot be changed, and still pass for dicts and lists."""

from collections.abc import Mapping
from typing import Any, NoReturn


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("This value is shared between episodes and cannot be changed. Change a copy.deepcopy() of it.")


class _FrozenDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return freeze, (dict(self),)

    def __deepcopy__(self, memo: Any) -> Any:
        return thaw(self)


class _FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return freeze, (list(self),)

    def __deepcopy__(self, memo: Any) -> Any:
        return thaw(self)


def freeze(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _FrozenDict({key: freeze(item) for key, item in value.items()})
    return _FrozenList(map(freeze, value)) if isinstance(value, list) else value


def thaw(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: thaw(item) for key, item in value.items()}
    return list(map(thaw, value)) if isinstance(value, list) else value
