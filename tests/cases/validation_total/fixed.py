import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

net = nn.Linear(3, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.1)

def evaluate():
    total = 0
    for x in torch.randn(20, 4, 3):
        total += net(x).square().mean().item()
    return total / 20

for epoch in range(2):
    optimizer.zero_grad()
    net(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
    score = evaluate()
