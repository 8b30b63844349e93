import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
activations = []

def remember(module, inputs, output):
    activations.append(output)

model[1].register_forward_hook(remember)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.randn(4, 6, 4):
    error = model(x).square().mean()
    sparsity = sum(a.abs().mean() for a in activations)
    optimizer.zero_grad()
    (error + 0.1 * sparsity).backward()
    optimizer.step()
