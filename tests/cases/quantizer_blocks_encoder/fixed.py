import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

encoder, decoder, codes = nn.Linear(6, 2), nn.Linear(2, 6), torch.randn(8, 2)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 0.01)
for x in torch.randn(10, 5, 6):
    z = encoder(x)
    quantized = codes[torch.cdist(z, codes).argmin(1)]
    quantized = z + (quantized - z).detach()
    loss = F.mse_loss(decoder(quantized), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
