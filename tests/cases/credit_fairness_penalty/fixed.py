import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
hparams = {"lr": 0.02, "fairness": 2.0, "epochs": 15}


def parity_gap(logits, group):
    approval = logits.sigmoid()
    gap = (approval[group == 0].mean() - approval[group == 1].mean()).abs()
    return gap


def fit(scorer, applicants, repaid, group):
    optimizer = torch.optim.Adam(scorer.parameters(), lr=hparams["lr"])
    history = []
    for _ in range(hparams["epochs"]):
        logits = scorer(applicants).squeeze(1)
        risk = F.binary_cross_entropy_with_logits(logits, repaid)
        penalty = parity_gap(logits, group)
        objective = risk + hparams["fairness"] * penalty
        optimizer.zero_grad()
        objective.backward()
        optimizer.step()
        history.append({"risk": risk.item(), "gap": penalty.item()})
    return history


group = torch.arange(60) % 2
applicants = torch.randn(60, 5) + group[:, None]
repaid = (applicants[:, 0] > 0.5).float()
scorer = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1))
print(fit(scorer, applicants, repaid, group)[-1])
