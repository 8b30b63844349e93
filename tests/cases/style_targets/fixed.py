import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU())
wanted = net(torch.rand(1, 1, 6, 6)).detach()
image = torch.rand(1, 1, 6, 6, requires_grad=True)
opt = torch.optim.Adam([image], lr=0.1)
for _ in range(3):
    opt.zero_grad()
    F.mse_loss(net(image), wanted).backward()
    opt.step()
