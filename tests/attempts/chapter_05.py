import torch
from torch.nn.functional import binary_cross_entropy_with_logits as bce


def gan_loop(*, name_inputs=False, retain=False, rescore=True, detach=False, use_real=True):
    def train(generator, discriminator, g_optimizer, d_optimizer, batches):
        for real, noise in batches:
            ones = torch.ones(len(real), 1, device=real.device)
            fake = generator(noise).detach() if detach else generator(noise)
            fake_scores = discriminator(fake)
            d_loss = bce(fake_scores, 1 - ones)
            if use_real:
                d_loss = d_loss + bce(discriminator(real), ones)
            d_optimizer.zero_grad()
            inputs = list(discriminator.parameters()) if name_inputs else None
            d_loss.backward(retain_graph=retain, inputs=inputs)
            d_optimizer.step()
            g_optimizer.zero_grad()
            bce(discriminator(fake) if rescore else fake_scores, ones).backward()
            g_optimizer.step()

    return train


ATTEMPTS = {
    "05-gan-shared-scores": {
        "another right answer": gan_loop(name_inputs=True),
        "retain_graph": gan_loop(retain=True, rescore=False),
        "retain_graph and score again": gan_loop(retain=True),
        "name the inputs but score once": gan_loop(name_inputs=True, rescore=False),
        "detach everything": gan_loop(detach=True),
        "drop a loss": gan_loop(name_inputs=True, use_real=False),
    },
}
