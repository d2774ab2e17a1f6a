"""How a setting is declared once, and then serves as a keyword, a flag and an entry in the documentation.

A setting is a field of a `Settings` dataclass (see settings.py). Its annotation says which values it takes, and
`setting` its help and default. `takes` turns the fields into a function's arguments, and cli/parser.py into flags.
"""

import functools
import inspect
import textwrap
import typing
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from inspect import Parameter
from typing import (
    Annotated,
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    cast,
    dataclass_transform,
    overload,
)

from tokenization.errors import InputError

P = ParamSpec("P")
S = TypeVar("S", bound="Settings")
R = TypeVar("R", covariant=True)
Owner = TypeVar("Owner")


@dataclass(frozen=True)
class Kind:
    """A kind of value. It goes into a setting's annotation, as in `Annotated[int, Kind("N", ...)]`."""

    metavar: str  # What stands for the value in --help.
    check: Callable[[str, Any], Any] = lambda name, value: value  # Returns the value in its usual form, or raises.
    parse: Callable[[str], Any] = str  # From a word of the command line.
    # More than one value: several words after one flag, the flag once for each, `*args` or `**kwargs`.
    several: Literal["words", "flags", "args", "kwargs"] | None = None


@dataclass(frozen=True)
class Setting:
    """One field of a `Settings` class."""

    name: str
    annotation: Any
    default: Any  # `Parameter.empty` if the setting is required.
    help: str
    is_positional: bool
    kind: Kind
    choices: tuple[str, ...]

    def checked(self, value: Any) -> Any:
        if value is None and self.default is not Parameter.empty:
            return self.default
        if self.choices and value not in self.choices:
            raise InputError(f"`{self.name}` is {value!r}. Choose from: {', '.join(self.choices)}.")
        return self.kind.check(self.name, value)

    def as_parameter(self) -> Parameter:
        if self.kind.several in ("args", "kwargs"):
            return Parameter(self.name, Parameter.VAR_POSITIONAL if self.is_positional else Parameter.VAR_KEYWORD)
        position = Parameter.POSITIONAL_OR_KEYWORD if self.is_positional else Parameter.KEYWORD_ONLY
        return Parameter(self.name, position, default=self.default)


def setting(help: str, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass_transform(frozen_default=True)
def arguments(settings: type[S]) -> type[S]:
    """Make a `Settings` class a frozen dataclass. Each method that is generated costs every command's start."""
    return dataclass(frozen=True, eq=False, repr=False)(settings)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def keywords(settings: type[S]) -> type[S]:
    """As `arguments`, for a class whose own settings are all keywords."""
    return dataclass(frozen=True, eq=False, repr=False, kw_only=True)(settings)


@dataclass(frozen=True)
class Settings:
    """The base of the dataclasses in settings.py. Making one checks each value, and then their combination."""

    def __post_init__(self) -> None:
        for each in declared(type(self)):
            object.__setattr__(self, each.name, each.checked(getattr(self, each.name)))
        self.check()

    @classmethod
    def of(cls, other: "Settings") -> Self:
        """These settings, with the values that `other` has for any of them."""
        return cls(**{each.name: getattr(other, each.name, None) for each in declared(cls)})

    def check(self) -> None:
        """Refuse settings that do not go together."""

    def given(self, *names: str) -> dict[str, Any]:
        """The values of these settings, with None for each that was left at its default."""
        defaults = {each.name: each.default for each in declared(type(self))}
        return {name: None if getattr(self, name) == defaults[name] else getattr(self, name) for name in names}


def _declared(settings: type[Settings]) -> list[Setting]:
    """A class's settings: the positional ones, then its own keywords, then those that it shares with others."""
    by_name, found = {part.name: part for part in fields(settings)}, []
    for name in dict.fromkeys(name for kind in settings.__mro__ for name in inspect.get_annotations(kind)):
        if part := by_name.get(name):
            default = Parameter.empty if part.default is MISSING else part.default
            shows_default = isinstance(default, str | int) and not isinstance(default, bool)
            text = part.metadata["help"] + (f" Default: {default}." if shows_default else "")
            kind = next((x for x in _parts_of(part.type) if isinstance(x, Kind)), Kind("NAME"))
            choices = tuple(x for x in _parts_of(part.type) if isinstance(x, str))
            found.append(Setting(name, part.type, default, text, not part.kw_only, kind, choices))
    return sorted(found, key=lambda each: each.as_parameter().kind)


declared = cast(Callable[[type[Settings]], list[Setting]], functools.cache(_declared))


class Function(Protocol[P, R]):
    """Editors show the first form, with each setting. The second lets `*args` and `**kwargs` through."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> R: ...


class Decorator(Protocol[P, S]):  # type: ignore[misc]
    """What `takes` returns, for a function or a method."""

    @overload
    def __call__(self, function: Callable[[S], R]) -> Function[P, R]: ...
    @overload
    def __call__(self, function: Callable[[Owner, S], R]) -> Callable[Concatenate[Owner, P], R]: ...


def takes(settings: Callable[P, S]) -> Decorator[P, S]:
    """Let a function whose last argument is a `settings` object be called with that object's fields instead.

    So `def export(settings: ExportSettings)` is called as `export(model, to=..., out=...)`. Its signature and its
    docstring then list every setting. Our own code, which has the object already, passes that alone.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        own, all_settings = inspect.signature(function), declared(typing.cast(Any, settings))
        leading = list(own.parameters.values())[:-1]  # `self` or `cls`, if any.
        signature = own.replace(parameters=[*leading, *(each.as_parameter() for each in all_settings)])

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not kwargs and len(args) == len(leading) + 1 and isinstance(args[-1], Settings):
                return function(*args)
            named = signature.bind(*args, **kwargs).arguments
            return function(*[named.pop(part.name) for part in leading], settings(**named))  # type: ignore[call-arg]

        lines = (
            textwrap.fill(f"{x.name}: {x.help}", 116, subsequent_indent="    ", break_on_hyphens=False)
            for x in all_settings
        )
        call.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:\n" + textwrap.indent("\n".join(lines), "    ")
        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate


def _parts_of(annotation: Any) -> list[Any]:
    """The kinds and the literal choices in an annotation such as `Count | None`."""
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:
        return list(arguments[1:])
    if typing.get_origin(annotation) is Literal:
        return list(arguments)
    return [part for argument in arguments for part in _parts_of(argument)]
