import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 2))
fast = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.randn(3, 5, 4):
    optimizer.zero_grad()
    out = fast(x)
    position = (out[:, 0] - 1).square().mean()
    speed = out[:, 1].abs().mean()
    position.backward()
    speed.backward()
    optimizer.step()
