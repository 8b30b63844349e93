import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

encoder, decoder = nn.Linear(6, 4), nn.Linear(2, 6)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 0.01)
shown = 0.0
for x in torch.randn(10, 5, 6):
    mean, log_std = encoder(x).chunk(2, 1)
    posterior = torch.distributions.Normal(mean, log_std.exp())
    kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0)).mean()
    loss = F.mse_loss(decoder(posterior.rsample()), x) + kl
    shown += kl.item()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
