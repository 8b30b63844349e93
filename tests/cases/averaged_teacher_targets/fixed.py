import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

student = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
teacher, x = copy.deepcopy(student), torch.randn(8, 3)
optimizer = torch.optim.SGD(student.parameters(), 0.1)
for epoch in range(2):
    targets = teacher(x).detach()
    for rows in torch.arange(8).split(4):
        optimizer.zero_grad()
        F.mse_loss(student(x[rows] + 0.3), targets[rows]).backward()
        optimizer.step()
        for slow, fast in zip(teacher.parameters(), student.parameters()):
            slow.data.mul_(0.9).add_(fast.data, alpha=0.1)
