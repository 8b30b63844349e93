import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

classifier = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).eval()
batches, labels = torch.randn(3, 5, 4), torch.randint(3, (15,))
temperature = nn.Parameter(torch.ones(1))

def calibrate():
    logits = torch.cat([classifier(x) for x in batches])
    optimizer = torch.optim.LBFGS([temperature], lr=0.1, max_iter=5)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(logits / temperature, labels)
        loss.backward()
        return loss

    optimizer.step(closure)

calibrate()
