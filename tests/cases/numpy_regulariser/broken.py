import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

net = nn.Linear(3, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    out = net(torch.randn(5, 3))
    spread = torch.tensor(out.detach().numpy().var())
    loss = out.mean().square() + 0.1 * spread
    opt.zero_grad()
    loss.backward()
    opt.step()
