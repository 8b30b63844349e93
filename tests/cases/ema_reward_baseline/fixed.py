import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

class Average:
    def __init__(self):
        self.value = 1.0

    def update(self, new):
        self.value = 0.9 * self.value + 0.1 * new.detach()
        return self.value

def main():
    model, scale = nn.Linear(3, 1), Average()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.randn(4, 5, 3):
        raw = model(x).square().mean()
        loss = raw / scale.update(raw)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model

model = main()
