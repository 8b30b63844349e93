import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

w = torch.randn(3, requires_grad=True)
x, y = torch.randn(8, 3), torch.randn(8)
penalty = w.exp().sum()
step = 0
while step < 4:
    loss = (x @ w - y).square().mean() + 0.1 * penalty
    loss.backward()
    w.data -= 0.1 * w.grad
    w.grad.zero_()
    step += 1
