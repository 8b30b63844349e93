import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.log_scale = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))

    def log_prob(self, x):
        base = torch.distributions.Normal(torch.zeros(2), self.log_scale.exp())
        return base.log_prob(x - self.shift).sum(-1)

model = Flow()
optimizer = torch.optim.Adam(model.parameters(), 0.05)
for x in 3 * torch.randn(4, 16, 2):
    optimizer.zero_grad()
    (-model.log_prob(x).mean()).backward()
    optimizer.step()
