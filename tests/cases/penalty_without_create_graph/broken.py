import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

critic = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1))
opt = torch.optim.Adam(critic.parameters())
for _ in range(3):
    x = torch.randn(5, 3, requires_grad=True)
    score = critic(x)
    (slope,) = torch.autograd.grad(score.sum(), x)
    loss = F.softplus(-score).mean() + slope.square().sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
