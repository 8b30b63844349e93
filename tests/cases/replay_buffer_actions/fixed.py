import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

actor, critic = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), nn.Linear(5, 1)
opt = torch.optim.SGD(critic.parameters(), lr=0.1)
memory = []
for _ in range(4):
    state = torch.randn(3)
    action = actor(state)
    memory.append((state, action.detach()))
    states, actions = (torch.stack(each) for each in zip(*memory))
    opt.zero_grad()
    critic(torch.cat([states, actions], 1)).square().mean().backward()
    opt.step()
