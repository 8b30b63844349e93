import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

w = torch.zeros(2, requires_grad=True)
for _ in range(3):
    (w - 1).square().sum().backward()
    w = (w - 0.1 * w.grad).detach().requires_grad_()
