import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

gain = torch.ones(3, requires_grad=True)
state = torch.zeros(3)
for _ in range(30):
    state = (state + gain * torch.randn(3)).tanh()
    state.sum().backward()
    state = state.detach()
