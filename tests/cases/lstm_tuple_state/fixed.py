import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(3, 5), nn.Linear(5, 2)
        self.hidden = (torch.zeros(1, 1, 5), torch.zeros(1, 1, 5))

    def forward(self, words):
        states, self.hidden = self.lstm(words, self.hidden)
        return self.out(states[:, 0])

tagger = Tagger()
opt = torch.optim.SGD(tagger.parameters(), lr=0.1)
for _ in range(3):
    opt.zero_grad()
    F.cross_entropy(tagger(torch.randn(4, 1, 3)), torch.randint(2, (4,))).backward()
    opt.step()
    tagger.hidden = tuple(h.detach() for h in tagger.hidden)
