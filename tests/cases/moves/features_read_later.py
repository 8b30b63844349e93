import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
images, labels = torch.randn(12, 3), torch.randn(12, 1)
encoder, head = nn.Linear(3, 3), nn.Linear(3, 1)
opt = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
features = encoder(images)
dataset = TensorDataset(features, labels)
for inputs, targets in DataLoader(dataset, batch_size=4):
    loss = (head(inputs) - targets).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(head(features).sum().item())
