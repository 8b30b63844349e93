import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for _ in range(3):
    x, t = torch.rand(6, 1, requires_grad=True), torch.rand(6, 1, requires_grad=True)
    u = net(torch.cat([x, t], 1))
    (u_x,) = torch.autograd.grad(u, x, torch.ones_like(u))
    (u_t,) = torch.autograd.grad(u, t, torch.ones_like(u))
    optimizer.zero_grad()
    ((u_t + u * u_x) ** 2).mean().backward()
    optimizer.step()
