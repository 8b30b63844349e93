import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

class Meter:
    sum = 0

    def add(self, value):
        self.sum += value

student = nn.Linear(4, 2)
teacher, meter = copy.deepcopy(student), Meter()
optimizer = torch.optim.SGD(student.parameters(), 0.1)
for x in torch.randn(6, 8, 4):
    loss = F.mse_loss(student(x + 0.1), teacher(x).detach())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for slow, fast in zip(teacher.parameters(), student.parameters()):
        slow.data.lerp_(fast.data, 0.1)
    meter.add(loss.item())
