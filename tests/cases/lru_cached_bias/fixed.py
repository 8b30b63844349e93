from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope, self.project = nn.Parameter(torch.tensor(0.3)), nn.Linear(4, 4)

    def position_bias(self, length):
        steps = torch.arange(length)
        return -self.slope.exp() * (steps[:, None] - steps).abs()

    def forward(self, x):
        bias = self.position_bias(len(x))
        return (self.project(x) @ x.T + bias).softmax(-1) @ x

model = Attention()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.randn(4, 5, 4):
    optimizer.zero_grad()
    F.mse_loss(model(x), x.flip(0)).backward()
    optimizer.step()
