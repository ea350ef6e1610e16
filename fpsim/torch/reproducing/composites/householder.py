"""The QR factorisation, which `nn.init.orthogonal_` needs."""

from __future__ import annotations

import torch
from torch.nn.functional import pad

from fpsim.torch.reproducing.primitives.floats import FIELDS, Tensor
from fpsim.torch.reproducing.refusals import refusal
from fpsim.torch.reproducing.rules.table import require


def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """Householder's reflections, with LAPACK's signs."""
    if a.is_complex():
        raise refusal(torch.ops.aten.linalg_qr.default, "there is no rule for complex numbers")
    require(a.ndim > 1 and a.dtype in FIELDS, "linalg.qr takes matrices of float32 or float64")
    require(mode in ("reduced", "complete", "r"), f"qr received unrecognized mode '{mode}'")
    (m, n), rest, rows, steps = a.shape[-2:], a, [a[..., :0, :]], []
    for j in range(k := min(m, n)):
        head, tail = rest[..., :1, :1], rest[..., 1:, :1]
        norm = torch.linalg.vector_norm(rest[..., :1], 2, -2, keepdim=True)
        v = torch.cat([head + torch.where(head < 0, -norm, norm), tail], -2)
        w = v / torch.where(norm == 0, 1, norm * (norm + head.abs()))
        # LAPACK leaves a column alone if it needs no reflection.
        sign = torch.where((tail == 0).all(-2, keepdim=True) & (norm > 0), -1, 1).to(a.dtype)
        rest = rest - v * (w * rest).sum(-2, keepdim=True)
        rows.append(pad(rest[..., :1, :] * sign, (j, 0)))
        steps.append((v, w, sign))
        rest = rest[..., 1:, 1:]
    extra = m - k if mode == "complete" else 0
    r = pad(torch.cat(rows, -2).triu(), (0, 0, 0, extra))
    if mode == "r":
        return a.new_empty(0), r
    q = torch.eye(m - k, extra, dtype=a.dtype, device=a.device).repeat(*a.shape[:-2], 1, 1)
    for v, w, sign in reversed(steps):
        q = torch.cat([pad(sign, (0, q.shape[-1])), pad(q, (1, 0))], -2)
        q = q - v * (w * q).sum(-2, keepdim=True)
    return q, r
