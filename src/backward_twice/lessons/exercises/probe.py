"""Runs a learner's `train.py`, and saves what its optimizer saw. It is started as a script.

python probe.py RECORD [ARGUMENTS ...]
"""

from __future__ import annotations

import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook


class Probe:
    def __init__(self) -> None:
        self.seen: dict[str, Any] = {"start": {}, "steps": [], "retains": "", "error": None}
        self._folder = Path.cwd()
        self._parameters: dict[str, torch.Tensor] = {}
        self._backward = torch.autograd.backward

    def _place(self, stack: traceback.StackSummary) -> str:
        for frame in reversed(stack):
            file = self._folder / frame.filename
            if file.is_relative_to(self._folder) and file.is_file():
                name = file.relative_to(self._folder).as_posix()
                return f"Line {frame.lineno} of `{name}`, `{frame.line}`,"
        return "The program"

    def _note_model(self, module: torch.nn.Module, _: object) -> None:
        if not self._parameters:
            self._parameters = dict(module.named_parameters())
            self.seen["start"] = {
                name: each.data.clone() for name, each in self._parameters.items()
            }

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        self.seen["steps"].append(
            {
                name: each.grad.detach().clone()
                for name, each in self._parameters.items()
                if id(each) in held and each.grad is not None
            }
        )

    def _note_backward(
        self,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        **options: Any,
    ) -> None:
        if retain_graph or create_graph:
            self.seen["retains"] = self._place(traceback.extract_stack())
        self._backward(tensors, grad_tensors, retain_graph, create_graph, **options)

    def run(self, arguments: list[str]) -> None:
        register_module_forward_pre_hook(self._note_model)
        register_optimizer_step_pre_hook(self._note_step)
        vars(torch.autograd)["backward"] = self._note_backward
        sys.argv = ["train.py", *arguments]
        sys.path.insert(0, str(self._folder))
        try:
            runpy.run_path("train.py", run_name="__main__")
        except Exception as error:
            place = self._place(traceback.extract_tb(error.__traceback__))
            self.seen["error"] = (place, f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    probe, record = Probe(), sys.argv[1]
    try:
        probe.run(sys.argv[2:])
    finally:
        torch.save(probe.seen, record)
