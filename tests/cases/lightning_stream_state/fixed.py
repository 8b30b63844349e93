import torch
import torch.nn.functional as F
from torch import nn
import lightning as L

torch.set_num_threads(1)
torch.manual_seed(0)

class Forecaster(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(2, 6, batch_first=True), nn.Linear(6, 2)
        self.carry = None

    def training_step(self, batch, index):
        out, self.carry = self.gru(batch[:, :-1], self.carry)
        self.carry = self.carry.detach()
        return F.mse_loss(self.head(out), batch[:, 1:])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

model = Forecaster()
trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(16, 5, 2), batch_size=4))
