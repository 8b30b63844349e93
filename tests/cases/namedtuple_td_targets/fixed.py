import copy
from collections import deque, namedtuple

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

Transition = namedtuple("Transition", "state target")
online = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
frozen = copy.deepcopy(online)
optimizer = torch.optim.Adam(online.parameters(), 0.01)
replay = deque(maxlen=6)
for step in range(12):
    state, after = torch.randn(3), torch.randn(3)
    with torch.no_grad():
        target = 1.0 + 0.9 * frozen(after).max()
    replay.append(Transition(state, target))
    if len(replay) < 4:
        continue
    batch = Transition(*zip(*replay))
    loss = F.smooth_l1_loss(online(torch.stack(batch.state))[:, 0], torch.stack(batch.target))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
