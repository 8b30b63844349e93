import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

cell = nn.GRUCell(1, 3)
optimizer = torch.optim.SGD(cell.parameters(), 0.1)
for sequence in torch.randn(3, 60, 2, 1):
    hidden, losses = None, []
    for x in sequence:
        hidden = cell(x, hidden)
        losses.append((hidden[:, :1] - x).square().mean())
    loss = torch.stack(losses).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
