"""A caller's inputs and options, checked against those that an operation takes."""

from __future__ import annotations

from inspect import Signature
from typing import Any

from fpsim.errors import InputError, unknown

SHARED_OPTIONS = ("arithmetic", "storage", "result_format", "order", "device")


def shared_and_own(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that every operation takes, and the rest."""
    shared = {name: value for name, value in options.items() if name in SHARED_OPTIONS}
    return shared, {name: value for name, value in options.items() if name not in shared}


def bound_arguments(
    op: str, signature: Signature, inputs: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Every input and option, with the operation's own defaults filled in."""
    shared, own = shared_and_own(options)
    parameters = signature.parameters.values()
    arrays = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
    for name in own:
        if name not in [p.name for p in (*arrays, *keywords)]:
            raise unknown(f"{op} option", name, [*(p.name for p in keywords), *SHARED_OPTIONS])
    for keyword in keywords:
        if keyword.default is keyword.empty and keyword.name not in own:
            raise InputError(f"{op} needs the option {keyword.name}")
    wanted = ", ".join(p.name if p.default is p.empty else f"optionally {p.name}" for p in arrays)
    try:
        call = signature.bind(*inputs, **own)
    except TypeError:
        raise InputError(f"{op} takes the inputs {wanted}, and got {len(inputs)}") from None
    call.apply_defaults()
    if any(call.arguments[p.name] is None and p.default is p.empty for p in arrays):
        raise InputError(f"{op} takes the inputs {wanted}, and only an optional one may be None")
    return call.args, call.kwargs | shared
