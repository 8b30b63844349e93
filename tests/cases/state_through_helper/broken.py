import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

rnn = nn.LSTM(2, 3)
optimizer = torch.optim.SGD(rnn.parameters(), 0.1)

def train_window(x, h):
    out, h = rnn(x, h)
    loss = out.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item(), h

hidden = None
for x in torch.randn(3, 4, 1, 2):
    value, hidden = train_window(x, hidden)
