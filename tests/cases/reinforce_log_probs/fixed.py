import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

policy = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
opt = torch.optim.Adam(policy.parameters())
log_probs = []
for episode in range(3):
    for _ in range(5):
        choice = torch.distributions.Categorical(logits=policy(torch.randn(4)))
        log_probs.append(choice.log_prob(choice.sample()))
    loss = -torch.stack(log_probs).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
    log_probs.clear()
