import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 3)
        self.register_buffer("bank", torch.randn(12, 3))

    def forward(self, x, rows):
        z = F.normalize(self.encoder(x), dim=1)
        loss = F.cross_entropy(z @ self.bank.clone().T, rows)
        self.bank[rows] = z
        return loss

model = Bank()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for rows in torch.arange(12).split(4):
    optimizer.zero_grad()
    model(torch.randn(4, 4), rows).backward()
    optimizer.step()
