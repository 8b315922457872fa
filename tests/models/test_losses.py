"""Every loss against its naive transcription, in value and in gradient."""

import statistics

import pytest
import torch
from torch.nn import functional as F

from ctvlp.models.losses.base import Rows
from ctvlp.models.losses.statement import direction_overlap, statement_loss
from ctvlp.models.methods.scale_vlp.modeling_scale_vlp import log_gaussian, soft_weights, spatial_moments
from ctvlp.models.methods.spectrum.losses import fit_burden_order
from tests import tiny
from tests.models import naive

STUDIES = [0, 1, 1, 2, 3, 4, 5]  # rows 1 and 2 are reconstructions of one scan
PATIENTS = [0, 1, 1, 2, 2, 3, 4]
B = len(STUDIES)


def vectors(*shape):
    return F.normalize(torch.randn(B, *shape, 16), dim=-1).requires_grad_()


@pytest.fixture
def rows():
    torch.manual_seed(1)
    ids = {"study_ids": torch.tensor(STUDIES), "patient_ids": torch.tensor(PATIENTS)}
    return Rows(image_embeds=vectors(), text_embeds=vectors(), **ids)


def assert_same(ours, expected, rows, model):
    leaves = [tensor for tensor in (*rows.values(), *model.parameters()) if tensor.requires_grad]
    assert ours.keys() == expected.keys()
    for name in ours:
        assert ours[name] > 0, name
        torch.testing.assert_close(ours[name], expected[name], rtol=1e-4, atol=1e-6)
        mine, theirs = (
            torch.autograd.grad(terms[name], leaves, retain_graph=True, materialize_grads=True)
            for terms in (ours, expected)
        )
        assert any(gradient.any() for gradient in mine), name
        torch.testing.assert_close(mine, theirs, rtol=1e-3, atol=2e-5)


def test_clip(rows):
    model = tiny.model("ct_clip")
    expected = naive.clip(rows["image_embeds"], rows["text_embeds"], model.logit_scale.exp(), STUDIES)
    assert model.scale.item() == pytest.approx(1 / 0.07)
    assert_same(model.losses(rows), {"global": expected}, rows, model)


def test_siglip(rows):
    model = tiny.model("ct_siglip")
    assert (model.scale.item(), model.logit_bias.item()) == pytest.approx((10, -10))
    expected = naive.siglip(
        rows["image_embeds"], rows["text_embeds"], model.logit_scale.exp(), model.logit_bias, STUDIES
    )
    assert_same(model.losses(rows), {"sigmoid": expected}, rows, model)


@pytest.mark.parametrize(("crops", "symmetric"), [(1, True), (2, False), (3, True), (4, True)])
def test_t3d(rows, crops, symmetric):
    model = tiny.model("t3d", num_crops=crops, symmetric=symmetric, multi_view_weight=0.5)
    rows["crops"] = vectors(crops)
    align = naive.clip if symmetric else naive.picking
    expected = {
        "global": align(rows["image_embeds"], rows["text_embeds"], 1 / 0.07, STUDIES),
        "multi_view": 0.5 * naive.prototypes(rows["crops"], rows["image_embeds"], 0.07, STUDIES),
    }
    assert_same(model.losses(rows), expected, rows, model)


def test_t3d_linear_head(rows):
    model = tiny.model("t3d", cluster_head="linear", num_clusters=16, global_weight=0)
    rows["crops"] = vectors(3)
    assert_same(model.losses(rows), {"multi_view": naive.linear_clusters(rows["crops"], 0.07, STUDIES)}, rows, model)


def test_statements(rows):
    sentences, targets = vectors(4, 2), torch.randint(-1, 2, (B, 4))
    rows["sentences"], images = sentences, rows["image_embeds"]
    expected = naive.mean(
        naive.cross_entropy(
            {side: 5 * naive.dot(images[i], sentences[i, f, side]) for side in (0, 1)}, int(targets[i, f])
        )
        for i in range(B)
        for f in range(4)
        if targets[i, f] >= 0
    )
    similarities = torch.einsum("bfsd,bd->bfs", sentences, images)
    assert_same(
        {"s": statement_loss(similarities, targets, torch.tensor(5.0))}, {"s": expected}, rows, torch.nn.Identity()
    )
    assert statement_loss(similarities, torch.full((B, 4), -1), torch.tensor(5.0)) == 0


def test_overlap(rows):
    rows["sentences"] = vectors(4, 2)
    directions = [[naive.unit(present - absent) for absent, present in study] for study in rows["sentences"]]
    expected = naive.mean(
        sum(naive.dot(own[f], own[g]) ** 2 for f in range(4) for g in range(4) if f != g) / 4 for own in directions
    )
    assert_same({"o": direction_overlap(rows["sentences"]).mean()}, {"o": expected}, rows, torch.nn.Identity())


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"alpha": 0.3}, {"spatial": 0.3, "knowledge": 0.7}),
        ({"use_knowledge": False, "kappa_mean": 0.05, "kappa_covariance": 0.01}, {"spatial": 1}),
        ({"use_spatial": False}, {"knowledge": 1}),
        ({"use_spatial": False, "use_knowledge": False}, {"plain": 1}),
    ],
)
def test_scale_vlp(rows, settings, shares):
    model = tiny.model("scale_vlp", beta=2.0, temperature=0.2, **settings)
    saliency, images, texts = torch.rand(B, 2, 3, 4), rows["image_embeds"], rows["text_embeds"]
    rows["mean"], rows["covariance"] = spatial_moments(saliency)
    rows["knowledge"] = torch.randn(B, 5, requires_grad=True)
    moments = [naive.moments(volume) for volume in saliency]

    def kernel(i, j):
        product = 1
        for which, name in enumerate(("kappa_mean", "kappa_covariance")):
            squared = [[float(((a[which] - b[which]) ** 2).sum()) for b in moments] for a in moments]
            distances = [squared[a][b] ** 0.5 for a in range(B) for b in range(B) if STUDIES[a] != STUDIES[b]]
            kappa = settings.get(name) or statistics.median(distances)
            product *= torch.exp(torch.tensor(-squared[i][j] / (2 * kappa**2)))
        return product

    weights = {
        "spatial": [naive.soft_weights(images, 2.0, STUDIES, kernel)] * 2,
        "knowledge": [naive.soft_weights(rows["knowledge"], 2.0, STUDIES)] * 2,
        "plain": [naive.soft_weights(images, 2.0, STUDIES), naive.soft_weights(texts, 2.0, STUDIES)],
    }
    expected = {
        name: share * naive.swca(images, texts, model.logit_scale.exp(), *weights[name])
        for name, share in shares.items()
    }
    assert_same(model.losses(rows), expected, rows, model)


@pytest.mark.parametrize(("points", "kappa"), [(torch.zeros(4, 3), None), (torch.eye(4)[:, :3], 1e-6)])
def test_spatial_weights_sum_to_one_with_equal_volumes_or_a_narrow_kernel(points, kappa):
    others = ~torch.eye(4, dtype=torch.bool)
    weights = soft_weights(torch.randn(4, 8), others, 1.0, log_gaussian(points, others, kappa))
    torch.testing.assert_close(weights.sum(1), torch.ones(4))


@pytest.mark.parametrize(("aligner", "most"), [("target", 1000), ("target", 9), ("blind", 1000), ("none", 1000)])
def test_spectrum(rows, aligner, most):
    organ_of = [1, 0, 0]  # of the findings in sorted order
    weights = {"delta": 1.0, "direction": 2.0, "endpoint": 0.5, "composition": 3.0}
    model = tiny.model(
        "spectrum",
        organs=["lung", "heart", "aorta"],
        finding_organs={"Emphysema": "lung", "Pleural effusion": "lung", "Cardiomegaly": "heart"},
        aligner=aligner,
        max_relations=most,
        organ_burden_weight=0.25,
        direction_margin=0.3,
        min_gap=0.4,
        min_burden=0.5,
        min_confidence=0.6,
        **{f"{term}_weight": weight for term, weight in weights.items()},
    ).eval()
    model.organ_logit_scale.data.fill_(1.5)
    valid = torch.ones(B, 3, dtype=torch.bool)
    valid[0, 0] = valid[3, 1] = valid[0, 2] = False
    valid[3:, 2] = False  # the aorta is left with two rows of one study, which is too few
    scores = torch.rand(B, 3, 2) * torch.tensor([4.0, 1.0]) + torch.tensor([0.0, 0.5])
    rows.update(organ_embeds=vectors(3), snippet_embeds=vectors(3), organ_valid=valid, burden_scores=scores)

    expected = {"global": naive.clip(rows["image_embeds"], rows["text_embeds"], model.logit_scale.exp(), STUDIES)}
    expected["organ"] = naive.mean(
        naive.clip(
            rows["organ_embeds"][valid[:, organ], organ],
            rows["snippet_embeds"][valid[:, organ], organ],
            model.organ_logit_scale.exp(),
            [study for study, inside in zip(STUDIES, valid[:, organ], strict=True) if inside],
        )
        for organ in (0, 1)
    )
    found = naive.relations(scores[..., 0].tolist(), scores[..., 1].tolist(), PATIENTS, 0.4, 0.5, 0.6)
    kept = dict(sorted(found.items(), key=lambda item: -item[1])[:most])
    triples = [(a, b, c, p) for a, c, p in kept for b in range(B) if (a, b, p) in found and (b, c, p) in found]
    whole = naive.burden_alignment(
        model.burden,
        lambda i, p: rows["image_embeds"][i],
        lambda i, p: rows["text_embeds"][i],
        kept,
        triples,
        0.3,
        aligner,
    )
    organs = naive.burden_alignment(
        model.burden,
        lambda i, p: rows["organ_embeds"][i, organ_of[p]],
        lambda i, p: rows["snippet_embeds"][i, organ_of[p]],
        {key: weight for key, weight in kept.items() if valid[list(key[:2]), organ_of[key[2]]].all()},
        [key for key in triples if valid[list(key[:3]), organ_of[key[3]]].all()],
        0.3,
        aligner,
    )
    for term, weight in weights.items():
        expected |= {f"study_{term}": weight * whole[term], f"organ_{term}": 0.25 * weight * organs[term]}
    assert_same(model.losses(rows), expected, rows, model)
    assert len(found) > 9
    assert (model.statistics["relations"], model.statistics["triples"]) == (len(kept), len(triples))


def test_the_burden_order_of_the_published_gaps():
    order = fit_burden_order([0, 1, 0], [1, 3, 3], [0.034, 0.011, 0.060], count=4)
    assert order.tolist() == pytest.approx([0, 0.709, float("nan"), 1], abs=1e-3, nan_ok=True)
