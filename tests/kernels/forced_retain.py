"""Forces `retain_graph=True` on every backward call, from outside the notebook."""

import torch


def start():
    engine = torch.autograd._engine_run_backward

    def retaining(outputs, gradients, _retain_graph, *args, **kwargs):
        return engine(outputs, gradients, True, *args, **kwargs)

    torch.autograd._engine_run_backward = retaining
