import torch


def steering(backward):
    def steer(generator, judge, embeddings, optimizer, noise):
        for _ in range(3):
            optimizer.zero_grad()
            image = generator(noise + embeddings)
            backward(image, judge(image), image.square().mean())
            optimizer.step()

    return steer


@steering
def two_roots(image, guidance, penalty):
    torch.autograd.backward([image, penalty], [guidance, None])


@steering
def retain(image, guidance, penalty):
    ((image * guidance).sum() + penalty).backward(retain_graph=True)


@steering
def retain_first_only(image, guidance, penalty):
    image.backward(guidance, retain_graph=True)
    penalty.backward()


@steering
def detach_all(image, guidance, penalty):
    ((image.detach() * guidance).sum() + penalty.detach()).backward()


@steering
def drop_penalty(image, guidance, penalty):
    image.backward(guidance)


@steering
def sum_of_differences(image, guidance, penalty):
    ((image.detach() - guidance - image).sum() + penalty).backward()


ATTEMPTS = {
    "07-fit-the-budget": {
        "another right answer": two_roots,
        "retain_graph": retain,
        "retain on the first call only": retain_first_only,
        "detach everything": detach_all,
        "drop a loss": drop_penalty,
        "add the guidance as a constant": sum_of_differences,
    },
}
