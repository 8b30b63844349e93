from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

@dataclass
class Belief:
    mean: torch.Tensor
    hidden: torch.Tensor

cell, prior = nn.GRUCell(5, 4), nn.Linear(4, 3)
optimizer = torch.optim.SGD([*cell.parameters(), *prior.parameters()], 0.1)

def advance(belief, seen):
    hidden = cell(torch.cat([belief.mean, seen], 1), belief.hidden)
    return Belief(prior(hidden), hidden)

belief = Belief(torch.zeros(2, 3), torch.zeros(2, 4))
for seen in torch.randn(4, 2, 2):
    belief = Belief(belief.mean.detach(), belief.hidden.detach())
    belief = advance(belief, seen)
    loss = (belief.mean - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
