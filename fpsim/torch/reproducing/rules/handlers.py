"""`handler_for`: what is done with each op. One that fits no case here is refused."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table

from fpsim.errors import UnsupportedError
from fpsim.torch.lowering import unrounded
from fpsim.torch.lowering.calls import RENAMES, taken_arguments
from fpsim.torch.lowering.table import RULES, Rule
from fpsim.torch.reproducing.calls import Call, Op
from fpsim.torch.reproducing.composites import COMPOSITES, autocast
from fpsim.torch.reproducing.programs import Program
from fpsim.torch.reproducing.rules import (  # noqa: F401 (importing a family registers its rules)
    choices,
    complex_numbers,
    conversions,
    convolutions,
    decompositions,
    distributions,
    draws,
    formulas,
    resizing,
    writes,
)
from fpsim.torch.reproducing.rules.table import DECOMPOSITIONS, FORMULAS, TENSOR_RULES
from fpsim.torch.schemas import FOREACH, VALUELESS, base_name, has_kernel, names, tensors_in

_KEYS = torch._C.DispatchKey
# These only move or inspect bits, beside the lowering table's exact ops.
_MOVING = names("""
    alias_copy as_strided_copy as_strided_scatter diagonal_copy expand_copy narrow_copy permute_copy select_copy
    slice_copy split_copy split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy view_copy
    unsqueeze_copy detach_copy _reshape_copy _lazy_clone _new_zeros_with_same_feature_meta _has_same_storage_numel
    _efficientzerotensor _chunk_cat block_diag rot90 complex conj_physical _conj_physical _print _linalg_check_errors
    view_as_real_copy view_as_complex_copy is_set_to dense_dim sparse_dim
""")
# PyTorch's own kernel for each of these only calls other ops, and the same ones on every device.
_EXPANDED = names("""
    rand randn randint rand_like randn_like randint_like hann_window hamming_window blackman_window bartlett_window
    allclose deg2rad rad2deg dist _euclidean_dist _trilinear affine_grid_generator soft_margin_loss
    soft_margin_loss_backward rrelu_with_noise_backward linalg__powsum fft_fftfreq fft_rfftfreq conv_tbc
""")
# These make an empty tensor, and fill it by their `out=` or in-place form.
_FACTORIES = names("arange range linspace logspace randperm normal normal_functional")
# These take PyTorch's decompositions.
_DECOMPOSED = names("""
    linalg_cross sinc max_unpool2d max_unpool3d logaddexp2 special_xlog1py special_entr mvlgamma batch_norm_backward
""")
# Reaching one of these means that something has chosen a kernel by device, above the composites that prevent that.
_DEVICE_KERNELS = re.compile(r"cudnn|miopen|mkldnn|mps|_thnn|_fused|_scaled_dot|attention|transformer|slow_conv")
# Collectives that only move data between processes.
_COLLECTIVES = re.compile(r"c10d::(_?allgather|alltoall|barrier|broadcast|gather|recv|scatter|send)")


class Handler(NamedTuple):
    """With `calls_ops`, `run` is made of other ops, and those come back to the mode."""

    op: Op
    run: Callable[[Call], Any]
    calls_ops: bool = False


@cache
def handler_for(overload: Any) -> Handler | None:
    """None for an op that gives the same bits on every device as it is."""
    if overload.namespace in ("profiler", "prim") or _COLLECTIVES.match(overload.name()):
        return None
    op = Op(overload)
    if composite := COMPOSITES.get(overload.name().removeprefix("aten::")):
        return _composite(op, composite)
    if has_kernel(overload.name(), _KEYS.CompositeImplicitAutograd) and not (
        op.name in RULES and has_kernel(overload.name(), _KEYS.CPU)
    ):
        return _composite(op, partial(overload._op_dk, _KEYS.CompositeImplicitAutograd))
    if overload.namespace != "aten":
        return Handler(op, _refuse)
    name = base_name(overload)
    if overload.is_view or torch.Tag.inplace_view in overload.tags or name in VALUELESS | unrounded.BOOKKEEPING:
        return None
    if overload.name().startswith(f"aten::{FOREACH}") or name in _EXPANDED or name in _FACTORIES:
        for key in (_KEYS.CompositeExplicitAutograd, _KEYS.CompositeExplicitAutogradNonFunctional):
            if has_kernel(overload.name(), key):
                return _made_of_ops(op, partial(overload._op_dk, key))
    if name in _DECOMPOSED and (decomposition := decomposition_table.get(overload)):
        return _made_of_ops(op, decomposition)
    if rule := DECOMPOSITIONS.get(name) or DECOMPOSITIONS.get(overload.overloadpacket.__name__):
        return Handler(op, partial(_by_tensor_rule, rule), calls_ops=True)
    if run := _rule_for(op):
        return Handler(op, partial(complex_numbers.or_in_parts, run) if name in complex_numbers.IN_PARTS else run)
    return None if name in unrounded.EXACT or name in _MOVING else Handler(op, _on_integers)


def _made_of_ops(op: Op, function: Callable[..., Any]) -> Handler:
    return Handler(op, lambda call: function(*call.args, **call.kwargs), calls_ops=True)


def _composite(op: Op, function: Callable[..., Any]) -> Handler:
    """In inference mode a composite arrives whole. Unless autocast has cast it, its parts must meet autocast."""

    def run(call: Call) -> Any:
        with torch.overrides.enable_reentrant_dispatch() if torch.is_inference_mode_enabled() else nullcontext():
            return function(*call.args, **call.kwargs)

    is_plain = op.overload.is_view or op.overload.name().removeprefix("aten::") in autocast.CAST
    return _made_of_ops(op, function) if is_plain else Handler(op, run, calls_ops=True)


def _rule_for(op: Op) -> Callable[[Call], Any] | None:
    if op.name in ("_to_copy", "copy"):
        return conversions.copy if op.name == "copy" else conversions.to_copy
    if op.name in conversions.COMPARING:
        return conversions.compare
    if op.name in TENSOR_RULES:
        return partial(_by_tensor_rule, TENSOR_RULES[op.name])
    rule = FORMULAS.get(op.name) or RULES.get(op.name)
    if rule is None or rule.from_source or _DEVICE_KERNELS.search(op.name):
        return None
    return partial(resizing.with_bytes, Program(op, rule)) if "upsample" in op.name else Program(op, rule)


def _by_tensor_rule(rule: Rule, call: Call) -> Any:
    arguments = taken_arguments(call.op.name, rule, call.op.schema, call.given, RENAMES | dict(rule.renames))
    results = rule.function(**(arguments | {"call": call} if "call" in arguments else arguments))
    return call.returning(results if isinstance(results, list) else [results])


def _refuse(call: Call) -> None:
    raise UnsupportedError("there is no rule for it")


def _on_integers(call: Call) -> Any:
    """An op with no rule may still work on integers alone, unless it draws at random."""

    def has_floats(values: Any) -> bool:
        return any(x.is_floating_point() or x.is_complex() for x in tensors_in(values))

    is_random = torch.Tag.nondeterministic_seeded in call.op.overload.tags
    if is_random or has_floats(list(call.given.values())) or has_floats([returned := call.natively()]):
        _refuse(call)
    return returned
