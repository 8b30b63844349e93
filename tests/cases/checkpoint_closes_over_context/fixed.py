import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.set_num_threads(1)
torch.manual_seed(0)

embed, blocks = nn.Linear(3, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
optimizer = torch.optim.SGD([*embed.parameters(), *blocks.parameters()], 0.1)
for _ in range(2):
    context = embed(torch.randn(2, 3)).tanh()
    x = torch.randn(2, 4, requires_grad=True)
    for block in blocks:
        x = checkpoint(lambda h, block=block: block(h) * context, x, use_reentrant=False)
    optimizer.zero_grad()
    x.square().mean().backward()
    optimizer.step()
