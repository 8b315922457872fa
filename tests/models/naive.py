"""The papers' equations, one number at a time. Nothing here is shared with the library."""

import torch


def unit(x):
    return x / (x * x).sum().sqrt()


def dot(a, b):
    return (a * b).sum()


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def cross_entropy(logits, target):
    """`logits` maps each candidate to its logit."""
    return -torch.log(torch.exp(logits[target]) / sum(torch.exp(logit) for logit in logits.values()))


def candidates(i, studies):
    return [j for j in range(len(studies)) if j == i or studies[j] != studies[i]]


def picking(queries, keys, scale, studies):
    rows = range(len(studies))
    return mean(cross_entropy({j: scale * dot(queries[i], keys[j]) for j in candidates(i, studies)}, i) for i in rows)


def clip(images, texts, scale, studies):
    return (picking(images, texts, scale, studies) + picking(texts, images, scale, studies)) / 2


def binary_cross_entropy(logit, target):
    probability = 1 / (1 + torch.exp(-logit))
    return -torch.log(probability if target else 1 - probability)


def siglip(images, texts, scale, bias, studies):
    pairs = [(i, j) for i in range(len(studies)) for j in candidates(i, studies)]
    return sum(binary_cross_entropy(scale * dot(images[i], texts[j]) + bias, i == j) for i, j in pairs) / len(studies)


def prototypes(crops, volumes, temperature, studies):
    losses = []
    for i, own in enumerate(crops):
        for m, crop in enumerate(own):
            logits = {}
            for j in candidates(i, studies):
                members = [other for n, other in enumerate(crops[j]) if (j, n) != (i, m)]
                logits[j] = dot(crop, volumes[j] if len(own) == 1 else unit(mean(members))) / temperature
            losses.append(cross_entropy(logits, i))
    return mean(losses)


def linear_clusters(outputs, temperature, studies):
    return mean(
        cross_entropy({j: crop[j] / temperature for j in candidates(i, studies)}, i)
        for i, own in enumerate(outputs)
        for crop in own
    )


def soft_weights(vectors, beta, studies, kernel=lambda i, j: 1.0):
    vectors, rows = vectors.detach(), range(len(studies))
    a = [
        [(studies[i] != studies[j]) * torch.exp(beta * dot(unit(vectors[i]), unit(vectors[j]))) for j in rows]
        for i in rows
    ]
    w = [[value / (sum(row) + 1e-12) * kernel(i, j) for j, value in enumerate(row)] for i, row in enumerate(a)]
    return [[value / (sum(row) + 1e-30) for value in row] for row in w]


def swca(images, texts, scale, volume_weights, text_weights):
    rows = range(len(images))
    return mean(
        sum((w[i][j] + (i == j)) * binary_cross_entropy(scale * dot(a[i], b[j]), i == j) for i in rows for j in rows)
        / len(images)
        for a, b, w in ((images, texts, volume_weights), (texts, images, text_weights))
    )


def moments(saliency):
    cells = [
        (z, y, x) for z in range(saliency.shape[0]) for y in range(saliency.shape[1]) for x in range(saliency.shape[2])
    ]
    centres = [(torch.tensor(cell) + 0.5) / torch.tensor(saliency.shape) for cell in cells]
    shares = [saliency[cell] / saliency.sum() for cell in cells]
    mu = sum(share * centre for share, centre in zip(shares, centres, strict=True))
    return mu, sum(share * torch.outer(c - mu, c - mu) for share, c in zip(shares, centres, strict=True))


def relations(burden, confidence, patients, delta, s_min, eta):
    """Every candidate (a, b, p) with its weight."""
    return {
        (a, b, p): (burden[b][p] - burden[a][p]) * min(confidence[a][p], confidence[b][p])
        for p in range(len(burden[0]))
        for a in range(len(burden))
        for b in range(len(burden))
        if patients[a] != patients[b]
        and burden[b][p] - burden[a][p] >= delta
        and min(burden[a][p], burden[b][p]) >= s_min
        and min(confidence[a][p], confidence[b][p]) >= eta
    }


def burden_alignment(head, image, text, kept, triples, margin, aligner):
    """`image(study, p)` and `text(study, p)` are the projected vectors at one scope."""

    def adapt(adapter, z, p):
        x = torch.cat([z, getattr(head.findings, head.findings.keys[p])])
        return z + torch.sigmoid(adapter.gate(x)) * adapter.update(x)

    def u(study, p):
        return adapt(head.vision_adapter, image(study, p), p)

    def aligned(a, b, p):
        if aligner == "none":
            return u(a, p)
        x = u(a, p) if aligner == "blind" else torch.cat([u(a, p), u(b, p), u(b, p) - u(a, p), u(a, p) * u(b, p)])
        return u(a, p) + torch.sigmoid(head.aligner.gate(x)) * head.aligner.update(x)

    def d_image(a, b, p):
        return unit(head.vision_projector(u(b, p) - aligned(a, b, p)))

    def d_text(a, b, p):
        return unit(
            head.text_projector(adapt(head.text_adapter, text(b, p), p) - adapt(head.text_adapter, text(a, p), p))
        )

    terms = dict.fromkeys(["delta", "direction", "endpoint"], 0)
    for (a, b, p), weight in kept.items():
        share = weight / sum(kept.values())
        forward, reverse = dot(d_image(a, b, p), d_text(a, b, p)), dot(d_image(b, a, p), d_text(a, b, p))
        predicted = head.endpoint(torch.cat([aligned(a, b, p), u(b, p) - aligned(a, b, p)]))
        terms["delta"] += share * (1 - forward)
        terms["direction"] += share * torch.relu(margin - (forward - reverse))
        terms["endpoint"] += share * mean((predicted - u(b, p)) ** 2)
    terms["composition"] = mean(
        mean((d_image(a, c, p) - unit(d_image(a, b, p) + d_image(b, c, p))) ** 2) for a, b, c, p in triples
    )
    return terms
