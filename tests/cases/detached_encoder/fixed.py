import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

encoder, head = nn.Linear(3, 3), nn.Linear(3, 1)
opt = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
for _ in range(3):
    code = encoder(torch.randn(5, 3))
    opt.zero_grad()
    head(code).square().mean().backward()
    opt.step()
