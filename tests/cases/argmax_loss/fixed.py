import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

net = nn.Linear(3, 4)
labels = torch.randint(4, (5,))
guess = net(torch.randn(5, 3))
loss = F.cross_entropy(guess, labels)
loss.backward()
