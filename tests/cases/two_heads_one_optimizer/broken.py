import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

trunk, left, right = nn.Sequential(nn.Linear(3, 4), nn.ReLU()), nn.Linear(4, 1), nn.Linear(4, 1)
opt = torch.optim.SGD(nn.ModuleList([trunk, left, right]).parameters(), lr=0.1)
for _ in range(3):
    features = trunk(torch.randn(5, 3))
    one = left(features).square().mean()
    two = right(features).abs().mean()
    opt.zero_grad()
    one.backward()
    two.backward()
    opt.step()
