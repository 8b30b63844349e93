import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

G, D = nn.Linear(2, 3), nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(), nn.Linear(4, 1))
opt_g, opt_d = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for step, real in enumerate(torch.randn(15, 6, 3)):
    fake = G(torch.randn(6, 2))
    opt_d.zero_grad()
    (F.softplus(D(fake.detach())) + F.softplus(-D(real))).mean().backward()
    opt_d.step()
    if step % 5 == 4:
        opt_g.zero_grad()
        F.softplus(-D(fake)).mean().backward()
        opt_g.step()
