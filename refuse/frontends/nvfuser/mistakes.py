"""nvFuser reports mistakes as `RuntimeError`s, so that is what its scripts catch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from refuse.errors import DTypeError, RefuseError, user_line

Function = TypeVar("Function", bound=Callable[..., Any])


def entry_point(function: Function) -> Function:
    """Marks what a script calls. Our errors leave it as RuntimeErrors, besides what they are."""

    @functools.wraps(function)
    def entered(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RefuseError as error:
            error.locate(error.where or user_line())
            _as_runtime_error(error)
            raise
        except TypeError as error:
            arguments_were_bound = error.__traceback__ and error.__traceback__.tb_next
            if arguments_were_bound:
                raise
            raise _as_runtime_error(DTypeError(str(error), where=user_line())) from None

    return cast(Function, entered)


def _as_runtime_error(error: RefuseError) -> RefuseError:
    if not isinstance(error, RuntimeError):
        kind: type = type(error)
        error.__class__ = _subclass(kind)
    return error


@functools.cache
def _subclass(kind: type[RefuseError]) -> type[RefuseError]:
    def reduce(error: RefuseError) -> tuple[Any, ...]:  # pickle cannot find this class by name
        return _as_runtime_error, (kind(error.message, hint=error.hint, where=error.where),)

    members = {"__module__": kind.__module__, "__reduce__": reduce}
    return type(kind.__name__, (kind, RuntimeError), members)
