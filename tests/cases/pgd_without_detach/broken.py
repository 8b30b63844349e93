import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

generator = nn.Sequential(nn.Linear(2, 4), nn.Sigmoid())
victim = nn.Linear(4, 3).requires_grad_(False)

def attack(start, labels):
    adversarial = start
    for _ in range(4):
        adversarial.retain_grad()
        F.cross_entropy(victim(adversarial), labels).backward()
        adversarial = (adversarial + 0.05 * adversarial.grad.sign()).clamp(0, 1)
    return adversarial

result = attack(generator(torch.randn(5, 2)), torch.arange(5) % 3)
