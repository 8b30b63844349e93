import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

class Pool:
    def __init__(self):
        self.images = []

    def query(self, image):
        self.images.append(image)
        return torch.cat(self.images[-3:])

G, D, pool = nn.Linear(2, 3), nn.Linear(3, 1), Pool()
opt_g, opt_d = torch.optim.SGD(G.parameters(), 0.1), torch.optim.SGD(D.parameters(), 0.1)
for _ in range(4):
    opt_g.zero_grad()
    F.softplus(-D(G(torch.randn(4, 2)))).mean().backward()
    opt_g.step()
    fake = G(torch.randn(4, 2))
    opt_d.zero_grad()
    F.softplus(D(pool.query(fake))).mean().backward()
    opt_d.step()
