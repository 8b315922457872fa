import csv

import pytest

from ctvlp.errors import ReportError
from ctvlp.reports import CT_RATE_FINDINGS, Vocabulary, parse_report

EFFUSION, NODULE, NODES = "Pleural effusion", "Lung nodule", "Lymphadenopathy"
AORTIC, CORONARY = "Arterial wall calcification", "Coronary artery wall calcification"


def verdict(text, name):
    finding = parse_report(text, [name]).findings[name]
    if not finding.present:
        assert not finding.uncertain
        assert finding.burden == 0
        return "denied" if finding.mentioned else "unmentioned"
    assert finding.mentioned
    return "hedged" if finding.uncertain else "affirmed"


CASES = {
    "affirmed": [
        ("No effusion, but there is consolidation.", "Consolidation"),
        ("No change in the nodule.", NODULE),
        ("No effusion, no significant interval change in 5 mm right upper lobe nodule.", NODULE),
        ("The effusion has not completely resolved.", EFFUSION),
        ("Near complete resolution of the effusion.", EFFUSION),
        ("No pneumothorax, small left pleural effusion.", EFFUSION),
        ("No effusion, cardiomegaly is present.", "Cardiomegaly"),
        ("No effusion and the heart is enlarged.", "Cardiomegaly"),
        ("Mild emphysema, effusion not seen.", "Emphysema"),
        ("Atelectasis is seen and a nodule is not detected.", "Atelectasis"),
        ("5 mm non-calcified nodule.", NODULE),
        ("No cavity within the consolidation.", "Consolidation"),
        ("No nodule is seen in this patient with emphysema.", "Emphysema"),
        ("No suspicious nodules, except for a 3 mm nodule.", NODULE),
        ("The nodule was not present on the prior study.", NODULE),
        ("No right pleural effusion; left effusion persists.", EFFUSION),
        ("No effusion on the right, but small on the left.", EFFUSION),
        ("CT without contrast shows emphysema.", "Emphysema"),
        ("Opacity, likely atelectasis.", "Atelectasis"),
        ("Findings suspicious for consolidation.", "Consolidation"),
        ("Opacities may represent atelectasis.", "Lung opacity"),
        ("Basal atelectasis, superimposed pneumonia is not excluded.", "Atelectasis"),
        ("Mosaic attenuation (air trapping?).", "Mosaic attenuation pattern"),
        ("Given the history of smoking, emphysema is seen.", "Emphysema"),
        ("Nodules in the thyroid and both lungs.", NODULE),
        ("Nodule in the right lower lobe adjacent to the liver.", NODULE),
        ("Small effusion and hepatic cyst.", EFFUSION),
        ("Hepatic cyst and small effusion.", EFFUSION),
        ("Small pleural and pericardial effusions.", EFFUSION),
        ("Small pleural and pericardial effusions.", "Pericardial effusion"),
        ("Heart: Normal size. Small effusion.", "Pericardial effusion"),
        ("Calcified plaque in the aorta and coronary arteries.", AORTIC),
        ("Calcified plaque in the aorta and coronary arteries.", CORONARY),
        ("Enlarged subcarinal node.", NODES),
        ("Emphysema: Mild, no bullae.", "Emphysema"),
        ("Nodule: no change.", NODULE),
        ("PLEURAL\u00a0EFFU\u00adSION", EFFUSION),
    ],
    "denied": [
        ("No effusion, but there is consolidation.", EFFUSION),
        ("No focal consolidation, large pleural effusion or pneumothorax is seen.", EFFUSION),
        ("No acute consolidation.", "Consolidation"),
        ("No new nodules, masses or effusions are seen.", EFFUSION),
        ("No finding suspicious for consolidation.", "Consolidation"),
        ("There is neither effusion nor consolidation.", "Consolidation"),
        ("Pleural thickening-effusion was not detected.", EFFUSION),
        ("Nodules, masses and consolidation were not observed in either lung.", NODULE),
        ("Pleural effusion isn’t seen.", EFFUSION),
        ("The effusion has resolved.", EFFUSION),
        ("Left effusion, resolved.", EFFUSION),
        ("There was a small effusion, which has resolved.", EFFUSION),
        ("Interval resolution of the left pleural effusion.", EFFUSION),
        ("No recurrence of the effusion.", EFFUSION),
        ("The nodule, which was seen on the old scan, is no longer visible.", NODULE),
        ("The chest tube has been removed.", "Medical material"),
        ("The heart is not enlarged.", "Cardiomegaly"),
        ("No increase in heart size.", "Cardiomegaly"),
        ("Normal heart size with enlarged pulmonary artery.", "Cardiomegaly"),
        ("No pleural or pericardial effusion.", EFFUSION),
        ("Small lymph nodes are seen. No lymphadenopathy.", NODES),
        ("Lymph nodes: No adenopathy.", NODES),
        ("Pleural effusion: No\nLung nodule: Yes", EFFUSION),
        ("No evidence of: effusion, consolidation.", "Consolidation"),
        ("No evidence of:\n- effusion\n- consolidation", "Consolidation"),
        ("There is no sign of pleural\neffusion.", EFFUSION),
        ("THERE IS NO EVIDENCE OF PNEUMOTHORAX OR OF ANY DEFINITE FOCAL\nCONSOLIDATION.", "Consolidation"),
        ("5 mm non-calcified nodule.", "Calcification"),
    ],
    "hedged": [
        ("A small effusion cannot be excluded.", EFFUSION),
        ("Cannot rule out a small effusion.", EFFUSION),
        ("Consolidation cannot be entirely excluded.", "Consolidation"),
        ("Opacities may represent atelectasis.", "Atelectasis"),
        ("Atelectasis versus consolidation.", "Atelectasis"),
        ("Atelectasis vs. consolidation.", "Consolidation"),
        ("Basal band (atelectasis?).", "Atelectasis"),
    ],
    "unmentioned": [
        ("A 1.2 cm nodule in the left lobe of the thyroid.", NODULE),
        ("A nodule in the lower lobe of the thyroid.", NODULE),
        ("Thyroid nodule. The nodule measures 12 mm.", NODULE),
        ("The adrenal is thick. It holds a nodule.", NODULE),
        ("Nodule in the thyroid, lungs clear.", NODULE),
        ("Thyroid: 5 mm nodule.", NODULE),
        ("Shoulder joint effusion.", EFFUSION),
        ("Small pericardial effusion.", EFFUSION),
        ("Subcutaneous emphysema.", "Emphysema"),
        ("Emphysema in the chest wall.", "Emphysema"),
        ("Calcified granuloma adjacent to the aorta.", AORTIC),
        ("Dilated aorta, coronary calcification.", AORTIC),
        ("Aortic valve calcification.", AORTIC),
        ("Umbilical hernia.", "Hiatal hernia"),
        ("The peribronchial wall thickness is normal.", "Peribronchial thickening"),
        ("History of emphysema.", "Emphysema"),
        ("Evaluate for effusion or nodule.", NODULE),
        ("Lymph nodes: see the neck study.", NODES),
    ],
}


@pytest.mark.parametrize(("expected", "text", "name"), [(key, *case) for key in CASES for case in CASES[key]])
def test_what_a_sentence_says(expected, text, name):
    assert verdict(text, name) == expected


@pytest.mark.parametrize(
    ("present", "absent"),
    [
        ("{} is present.", "{} is not present."),
        ("There is {}.", "There is no {}."),
        ("The scan demonstrates {}.", "The scan is free of {}."),
        ("Positive for {}.", "Negative for {}."),
        ("{} is confirmed.", "{} has been ruled out."),
    ],
)
def test_every_finding_is_read_by_its_own_name_and_no_denial_affirms_another(present, absent):
    names = [*Vocabulary.default().findings, "Azygos lobe"]
    for name in names:
        assert verdict(present.format(name), name) == "affirmed", name
        assert verdict(absent.format(name), name) == "denied", name
        assert not any(found.present for found in parse_report(absent.format(name), names).findings.values()), name


def test_the_default_findings_are_ct_rates_and_names_keep_their_spelling():
    assert tuple(parse_report("Normal.").findings) == CT_RATE_FINDINGS
    names = ["pleural_effusion", "LUNG NODULES", "pulmonary nodule"]
    findings = parse_report("Effusion and a nodule.", names).findings
    assert list(findings) == names
    assert all(finding.present for finding in findings.values())


def test_the_evidence_is_the_sentences_that_decided():
    report = parse_report("No right effusion. The heart is normal. Small left effusion.")
    assert report.findings[EFFUSION].evidence == "Small left effusion."
    assert report.findings[NODULE].evidence == ""


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("Two rib fractures.", "Rib fracture", "affirmed"),
        ("Fracture of the left fifth rib.", "Rib fracture", "affirmed"),
        ("No fracture of the ribs.", "Rib fracture", "denied"),
        ("Lung nodule and normal thyroid.", "Thyroid nodule", "unmentioned"),
        ("The cystic duct is normal.", "Cyst", "unmentioned"),
        ("History of gout. The lungs are clear.", "Gout", "unmentioned"),
        ("History of gout.", "Gout", "hedged"),
        ("HISTORY: denies fever.", "Fever", "denied"),
        ("Grade 2 (severe) stenosis.", "2 (severe) stenosis", "affirmed"),
    ],
)
def test_an_unknown_name_is_matched_by_its_own_words(text, name, expected):
    assert verdict(text, name) == expected


@pytest.mark.parametrize(("text", "names"), [(None, None), (float("nan"), None), ("Normal.", [""]), ("Normal.", [3])])
def test_what_is_not_text_is_refused(text, names):
    with pytest.raises(ReportError):
        parse_report(text, names)


def test_lidc_reports_give_back_their_ratings(real_data):
    names = ["Calcification", "Ground-glass opacity", "Spiculation", "Malignancy"]
    with (real_data / "lidc" / "manifest.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "train"]
    sizes = []
    for row in rows:
        findings = parse_report(row["report"], [*names, NODULE]).findings
        for name in names:
            if row[name] in ("0", "1"):
                assert (findings[name].present, findings[name].uncertain) == (row[name] == "1", False), row["report"]
        assert findings["Malignancy"].uncertain == (row["Malignancy"] not in ("0", "1")), row["report"]
        sizes.append((float(row["diameter_mm"]), findings[NODULE].burden))
    burdens = [burden for _, burden in sorted(sizes)]
    assert burdens == sorted(burdens)
    assert burdens[-1] > burdens[0] + 1.5
