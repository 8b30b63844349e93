import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for support, query in torch.randn(3, 2, 6, 1):
    weights = dict(model.named_parameters())
    support_loss = F.mse_loss(model(support), support.sin())
    grads = torch.autograd.grad(support_loss, list(weights.values()))
    fast = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), grads)}
    outer = F.mse_loss(functional_call(model, fast, query), query.sin()) + 0.1 * support_loss
    optimizer.zero_grad()
    outer.backward()
    optimizer.step()
