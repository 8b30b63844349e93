import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(3, 4), nn.Tanh())
optimizer = torch.optim.SGD(net.parameters(), 0.1)
previous = None
for frame in torch.randn(4, 2, 3):
    current = net(frame)
    loss = current.square().mean()
    if previous is not None:
        loss = loss + F.mse_loss(current, previous)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    previous = current.detach()
