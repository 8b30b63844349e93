import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.utils.parametrizations.weight_norm(nn.Linear(6, 3))
        self.tied = self.encode.weight

    def forward(self, x):
        return self.encode(x).tanh() @ self.tied

model = Autoencoder()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for x in torch.randn(4, 5, 6):
    loss = F.mse_loss(model(x), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
