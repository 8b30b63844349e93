import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainingArguments

torch.set_num_threads(1)
torch.manual_seed(0)

class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, x, labels=None):
        return self.layer(x).squeeze(-1)

class MyTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        loss = F.mse_loss(model(inputs["x"]), inputs["labels"])
        return loss

model = Regressor()
rows = [{"x": torch.randn(3), "labels": torch.tensor(1.0)} for _ in range(8)]
with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(folder, max_steps=3, per_device_train_batch_size=2, report_to=[], save_strategy="no", use_cpu=True, disable_tqdm=True)
    MyTrainer(model, settings, train_dataset=rows).train()
