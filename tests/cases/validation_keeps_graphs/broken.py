import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.randn(3, 8, 4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
model.eval()
predictions = []
for x in torch.randn(40, 8, 4):
    predictions.append(model(x))
print(torch.cat(predictions).mean().item())
