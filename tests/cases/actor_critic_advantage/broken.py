import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

class Agent:
    def __init__(self):
        self.actor, self.critic = nn.Linear(3, 2), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        self.actor_opt = torch.optim.Adam(self.actor.parameters(), 0.01)
        self.critic_opt = torch.optim.Adam(self.critic.parameters(), 0.01)

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def learn(self, states, returns):
        policy = torch.distributions.Categorical(logits=self.actor(states))
        value = self.critic(states).squeeze(1)
        advantage = returns - value
        self.descend(self.critic_opt, advantage.square().mean())
        self.descend(self.actor_opt, -(policy.log_prob(policy.sample()) * advantage).mean())

agent = Agent()
for _ in range(3):
    agent.learn(torch.randn(6, 3), torch.randn(6))
