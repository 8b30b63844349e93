import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

backbone, query, probe = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
optimizer = torch.optim.SGD([*query.parameters(), *probe.parameters()], 0.1)
for x in torch.randn(12, 5, 4):
    features = backbone(x).detach()
    weights = (query(features) @ features.T).softmax(-1)
    weights = weights * (torch.arange(5) < 4)
    loss = F.cross_entropy(probe(weights @ features), torch.arange(5) % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
