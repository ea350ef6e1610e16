"""Counting a run's steps.

A step of training ends with the optimiser's step, or where no optimiser is waiting, at the next call after a backward
pass. Validation starts no step. Only while there is no sign of training does each call of the model start one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fpsim.torch.captures.names import Names, alive


def _has_gradients(module: Any) -> bool:
    # Reentrant checkpointing puts gradients off until later. It runs in a Function, where forward mode is off too.
    put_off = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return (torch.is_grad_enabled() or put_off) and any(weight.requires_grad for weight in module.parameters())


class Steps:
    """`current` is the step that is running. `on_restart` is called if it goes back to 0 because training begins.

    `total` counts the steps that had work in them, and `updates` those that had a step of an optimiser. `kept` and
    `updates_kept` count those among them that were `wanted`.
    """

    def __init__(self, names: Names, wanted: Callable[[int], bool], on_restart: Callable[[], None]) -> None:
        self.current = 0
        self.total = self.kept = self.updates = self.updates_kept = 0
        self._names = names
        self._wanted = wanted
        self._on_restart = on_restart
        self._optimizers: WeakIdKeyDictionary | None = None
        self._had_gradients = False
        self._had_backward = False
        self._begin(0)

    def _begin(self, step: int) -> None:
        self.current = step
        self._first_called: Hashable = None
        self._is_counted = False
        self._is_training = False
        self._has_backward = False
        self._has_update = False
        self._is_over = False

    def _count(self) -> None:
        if not self._is_counted:
            self._is_counted = True
            self.total += 1
            self.kept += self._wanted(self.current)

    def forward(self) -> None:
        """Something is about to run that is no part of a backward pass or of an optimiser's step."""
        if self._is_over:
            self._begin(self.current + 1)

    def backward(self) -> None:
        """A backward pass is running."""
        self._has_backward = self._had_backward = True
        self._count()

    def updated(self, optimizer: Any) -> None:
        """An optimiser has taken its step. Another may follow it in the same step."""
        self._optimizers = self._optimizers or WeakIdKeyDictionary()
        self._optimizers[optimizer] = None
        self._count()
        if not self._has_update:
            self.updates += 1
            self.updates_kept += self._wanted(self.current)
        self._has_update = self._is_over = True

    def scaled(self) -> None:
        """GradScaler is updating its scale. That ends a step even if it kept the optimiser from running."""
        self._is_over |= self._has_backward

    def called(self, module: Any, *, may_start: bool) -> None:
        """A module with weights is being called from outside any other. LBFGS does so many times in one step."""
        identity, has_gradients = self._names.identity(module), _has_gradients(module)
        if has_gradients and not (self._had_gradients or self._had_backward or self.updates):
            self._restart()
        elif may_start and self._starts_step(identity, has_gradients):
            self._begin(self.current + 1)
        self._had_gradients |= has_gradients
        self._is_training |= has_gradients and any(part.training for part in [*module.children()] or [module])
        self._first_called = self._first_called or identity
        if has_gradients or not self._had_backward:
            self._count()

    def _restart(self) -> None:
        """The calls so far were a warm-up, or a check before training."""
        if self.current:
            self._on_restart()
        self.total = self.kept = 0
        self._begin(0)

    def _starts_step(self, identity: Hashable, has_gradients: bool) -> bool:
        if self._had_backward:
            return has_gradients and self._has_backward and not self._optimizer_waits()
        return identity == self._first_called and not (self._is_training and self._optimizer_waits())

    def _optimizer_waits(self) -> bool:
        """Whether an optimiser has the model's weights, and any gradients of this step are still there for it."""
        if self._optimizers is None:
            # PyTorch has no hook for the making of an optimiser, which may also have come before the capture.
            self._optimizers = WeakIdKeyDictionary(dict.fromkeys(alive(torch.optim.Optimizer)))
        groups = [group for optimizer in self._optimizers for group in vars(optimizer).get("param_groups", ())]
        weights = [weight for group in groups for weight in group["params"] if self._names.is_weight(weight)]
        return any(weight.grad is not None or not self._has_backward for weight in weights)

    def left_out(self) -> list[str]:
        """A note on the steps that a selection left out, if it left out any."""
        if self.kept == self.total:
            return []
        updates = (
            f", and {self.updates_kept:,} of the {self.updates:,} in which an optimiser ran" if self.updates else ""
        )
        return [f"the capture has {self.kept:,} of the run's {self.total:,} steps{updates}"]
