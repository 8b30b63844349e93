import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

table, mix = nn.Embedding(10, 4), nn.Linear(4, 4)
optimizer = torch.optim.Adam([*table.parameters(), *mix.parameters()], 0.01, fused=True)
adjacency, edges = torch.rand(10, 10), torch.randint(10, (12, 2))
for epoch in range(2):
    for batch in edges.split(4):
        nodes = mix(adjacency @ table.weight).tanh()
        score = (nodes[batch[:, 0]] * nodes[batch[:, 1]]).sum(1)
        optimizer.zero_grad()
        F.softplus(-score).mean().backward()
        optimizer.step()
