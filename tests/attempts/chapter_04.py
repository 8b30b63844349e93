import torch.nn.functional as F


def fit(classifier, optimizer, features, labels, *, retain=False):
    for batch, targets in zip(features.split(8), labels.split(8), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(classifier(batch), targets).backward(retain_graph=retain)
        optimizer.step()


def detach_each_batch(backbone, adapter, classifier, optimizer, images, labels):
    fit(lambda batch: classifier(adapter(backbone(batch).detach())), optimizer, images, labels)


def retain(backbone, adapter, classifier, optimizer, images, labels):
    fit(classifier, optimizer, adapter(backbone(images).detach()), labels, retain=True)


def detach_all(backbone, adapter, classifier, optimizer, images, labels):
    fit(classifier, optimizer, adapter(backbone(images)).detach(), labels)


def first_batch_only(backbone, adapter, classifier, optimizer, images, labels):
    fit(classifier, optimizer, adapter(backbone(images[:8]).detach()), labels[:8])


def reach_the_backbone(backbone, adapter, classifier, optimizer, images, labels):
    fit(lambda batch: classifier(adapter(backbone(batch))), optimizer, images, labels)


ATTEMPTS = {
    "04-half-trained": {
        "another right answer": detach_each_batch,
        "retain_graph": retain,
        "detach everything": detach_all,
        "drop a loss": first_batch_only,
        "reach the backbone": reach_the_backbone,
    },
}
