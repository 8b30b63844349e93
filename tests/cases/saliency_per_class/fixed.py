import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
x = torch.randn(4, requires_grad=True)
scores = model(x)
maps = []
for label in range(3):
    x.grad = None
    scores[label].backward(retain_graph=True)
    maps.append(x.grad.clone())
