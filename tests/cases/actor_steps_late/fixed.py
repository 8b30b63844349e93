import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

actor, critic = nn.Linear(3, 2), nn.Linear(2, 1)
actor_opt, critic_opt = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (actor, critic))
actor_loss = -critic(actor(torch.randn(4, 3))).mean()
critic(torch.randn(4, 2)).square().mean().backward()
actor_loss.backward()
critic_opt.step()
actor_opt.step()
