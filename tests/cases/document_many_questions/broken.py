import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

reader, answerer = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Bilinear(4, 2, 1)
slow, fast = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (reader, answerer))
for _ in range(2):
    document = reader(torch.randn(4))
    for question in torch.randn(3, 2):
        answerer(document, question).square().sum().backward()
        fast.step()
        fast.zero_grad()
    slow.step()
    slow.zero_grad()
