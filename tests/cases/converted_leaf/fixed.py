import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

x = torch.randn(8, 3)
weight = (torch.randn(3) * 0.01).requires_grad_()
for _ in range(3):
    ((x @ weight - 1) ** 2).mean().backward()
    with torch.no_grad():
        weight -= 0.1 * weight.grad
        weight.grad.zero_()
