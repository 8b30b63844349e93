from functools import partial

import torch
import torch.nn.functional as F


def step(optimizer, loss, retain=False):
    optimizer.zero_grad()
    loss.backward(retain_graph=retain)
    optimizer.step()


def pick_partners(scores):
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def captions(picture_model, caption_model, log_scale, optimizer, batches, how):
    once = log_scale.exp()
    for pictures, texts in batches[:-1] if how == "drop" else batches:
        scale = {"retain": once, "detach": once.detach()}.get(how, log_scale.exp())
        cosines = F.normalize(picture_model(pictures)) @ F.normalize(caption_model(texts)).T
        step(optimizer, pick_partners(cosines * scale), how == "retain")


def weather(body, head, optimizer, batches, how):
    level = 0
    for readings, temperatures in batches[:-1] if how == "drop" else batches:
        features = body(readings).tanh()
        if how == "detach":
            features = features.detach()
        step(optimizer, F.mse_loss(head(features - level), temperatures), how == "retain")
        level = 0.9 * level + 0.1 * features.mean(dim=0)
        if how != "retain":
            level = 0 if how == "forget" else level.detach()


def maze(network, optimizer, rounds, how):
    for states, moves, rewards, next_states in rounds:
        goals = rewards + 0.9 * network(next_states).amax(dim=1)
        for _ in range(1 if how == "drop" else 3):
            if how in ("inside", "inside, detached"):
                goals = rewards + 0.9 * network(next_states).amax(dim=1)
            if how not in ("retain", "inside"):
                goals = goals.detach()
            values = network(states).gather(1, moves[:, None])[:, 0]
            loss = F.smooth_l1_loss(values.detach() if how == "detach" else values, goals)
            step(optimizer, loss, how == "retain")


def forgery(forger, judge, forger_optimizer, judge_optimizer, batches, how):
    for noise, real in batches:
        forged = forger(noise)
        loss = F.softplus(-judge(forged.detach() if how == "detach" else forged)).mean()
        inputs = None if how in ("retain", "detach") else list(forger.parameters())
        loss.backward(inputs=inputs, retain_graph=how == "retain")
        forger_optimizer.step()
        forger_optimizer.zero_grad()
        loss = F.softplus(-judge(real)).mean()
        if how != "drop":
            loss = loss + F.softplus(judge(forged.detach())).mean()
        loss.backward()
        judge_optimizer.step()
        judge_optimizer.zero_grad()


def birdsong(encoder, optimizer, batches, how):
    start = {name: weight.clone() for name, weight in encoder.state_dict().items()}
    others = []
    for first_clips, second_clips in batches:
        keys = F.normalize(encoder(second_clips))
        if how == "detach":
            keys = keys.detach()
        old = others if how in ("retain", "penalty only") else [each.detach() for each in others]
        loss = pick_partners(5 * F.normalize(encoder(first_clips)) @ torch.cat([keys, *old]).T)
        others = [keys, *others][:2]
        if how != "drop":
            for name, weight in encoder.state_dict(keep_vars=how != "list only").items():
                loss = loss + (weight - start[name]).square().sum()
        step(optimizer, loss, how == "retain")


def versions(function, *more):
    usual = {
        "another right answer": "right",
        "retain_graph": "retain",
        "detach everything": "detach",
        "drop a loss": "drop",
    }
    ways = usual | {how: how for how in more}
    return {label: partial(function, how=how) for label, how in ways.items()}


ATTEMPTS = {
    "13-hunt-1": versions(captions),
    "13-hunt-2": versions(weather, "forget"),
    "13-hunt-3": versions(maze, "inside", "inside, detached"),
    "13-hunt-4": versions(forgery),
    "13-hunt-5": versions(birdsong, "list only", "penalty only"),
}
