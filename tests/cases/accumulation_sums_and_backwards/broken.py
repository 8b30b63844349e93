import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 3))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
loss = 0
for index, x in enumerate(torch.randn(8, 5, 4)):
    loss += F.cross_entropy(model(x), torch.arange(5) % 3) / 4
    loss.backward()
    if index % 4 == 3:
        optimizer.step()
        optimizer.zero_grad()
        loss = 0
