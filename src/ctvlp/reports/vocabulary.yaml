# The default vocabulary: English chest CT. docs/reports.md explains each table.
#
# A phrase is matched word by word, whatever its case, hyphens or plural -s.
# `a|b` is either word, and `*` at a word's start or end stands for any letters.
format_version: 1

sections:
  describing:
    findings: [report, description, result, observations, interpretation, ct findings, imaging findings]
    impression: [conclusion, opinion, summary, assessment, final impression, findings and impression,
      findings/impression, addendum]
  context:
    history: [clinical history, hx, clinical information, clinical info, clinical data, clinical details, clinical,
      clinical notes, clinical findings, patient history, medical history]
    indication: [clinical indication, reason, reason for exam, reason for examination, reason for study,
      reason for the exam, clinical question, question, referral, preliminary diagnosis, indication for exam]
    technique: [protocol, procedure, exam, examination, study, contrast, radiation dose, dose]
    comparison: [comparison study, prior study, priors]
    recommendation: [advice, follow-up]

# Where cues overlap, the one that starts first wins, and then the longest.
cues:
  # Denies the rest of its clause.
  negation_before:
    - no
    - without
    - w/o
    - neither|nor
    - never
    - denies|denied|deny|denying
    - negative for
    - free|clear of
    - absence|lack|resolution|removal|clearance|clearing of
    - no|without evidence|sign|finding of|for
    - not have|show|reveal|demonstrate|see|identify|detect|find|report|exhibit|contain|suggest|complain|experience|develop
    - not had|having|associated|accompanied|suggestive|suspicious|consistent|compatible|complaining
    - fails|failed to show|reveal|demonstrate
    - ruled out for
    - rather than
    - not believe|think|appreciate
    - not any
    - not in any
    - no recurrence|reaccumulation|return of
    - no increase in *bronch*|wall|density|attenuation|heart|cardiac|septal|interlobular
  # Denies the next few words only.
  negation_adjacent: [not, resolved]
  negation_prefix: [non]
  # Denies its clause back to the start.
  negation_after:
    - not observed|detected|seen|present|identified|found|noted|visualized|visualised|visible|evident|apparent|appreciated|demonstrated|suspected|monitored|encountered|distinguished|selected|shown|confirmed
    - not be observed|detected|seen|identified|found|visualized|distinguished
    - cannot be observed|detected|seen|identified|found|visualized|distinguished
    - not been observed|detected|seen|identified|found
    - not clearly|definitely|currently|convincingly observed|detected|seen|present|identified|visualized|evident
    - no longer observed|detected|seen|present|identified|visualized|visible|evident|apparent
    - is|are|was|were|has|have resolved|disappeared|cleared|removed|absent|negative|excluded
    - has|have|had been removed|excluded|resected
    - completely|fully|entirely|totally|now|since resolved|regressed|disappeared|cleared|removed
    - ruled out
    - absent
    - none
    - unlikely
    - disappeared
  hedge_before:
    - possible|possibly|questionable|equivocal|perhaps|maybe|may|might|could|query|potential|potentially
    - question|possibility of
    - cannot exclude
    - cannot rule out
    - not exclude
    - not rule out
    - difficult|unable to exclude
    - cannot entirely|completely|definitely exclude
    - differential
    - less likely
    - indeterminate|equivocal for
  hedge_after:
    - cannot|not be excluded
    - cannot|not be ruled out
    - cannot|not be *ly excluded
    - cannot|not be *ly ruled out
    - cannot|not *ly be excluded
    - not excluded
    - not *ly excluded
    - not ruled out
    - not been excluded
    - not been ruled out
    - is|are|remains possible|questionable|equivocal|uncertain|questioned
    - may|might|could be present
  versus: [versus|vs]
  # Affirms, with less confidence.
  likely:
    - likely|probable|probably|presumed|presumably|suspected|suggesting|suggests|favored|favoured
    - suspicious|concerning|worrisome|concern for
    - suggestive|suspicion of
    - in favor|favour of
  # Not a statement about this scan: history, a question, advice.
  aside_before:
    - history|hx of
    - h/o
    - r/o
    - rule out
    - to exclude
    - evaluate|assess|evaluation|assessment|screening|screen|monitor for
    - risk of|for
    - if
    - family history
    - surveillance for
  aside_after: [should|must be excluded, to be excluded]
  # Looks like a denial, but speaks of something that is there.
  neutral:
    - no|without change|increase|decrease|difference|growth|progression|regression|improvement|worsening
    - no|without significant|interval|appreciable|substantial|definite|obvious|marked|noticeable change|increase|decrease|difference|growth|progression|regression|improvement
    - no|without significant|appreciable|substantial interval change|increase|decrease|growth
    - not changed|change
    - not increased|decreased|grown in size|number
    - not significantly|substantially changed|change
    - not|partially|nearly|almost|largely|mostly|incompletely resolved|cleared
    - not|almost|nearly completely|fully|entirely resolved|regressed|cleared
    - partial|incomplete|near resolution|clearing of
    - near|almost|nearly complete resolution of
    - not previously seen|present|observed|identified|visualized|noted|detected
    - not seen|present|observed|identified|visualized|noted|detected previously|before
    - not seen|present|observed|identified|visualized|noted|detected|evident on|in prior|previous
    - not seen|present|observed|identified|visualized|noted|detected|evident on|in the prior|previous|old
    - not seen|present|observed|identified|visualized|noted|detected|evident on|in the patient s prior|previous
  # Looks like a cue or a grade, but is neither.
  plain: [de novo, en face|bloc, image|series|slice|segment|rib no,
    not only|exceed*|reach*, without contrast, without iv|intravenous contrast, small|large airway|vessel|bowel|cell]
  clause_break: [but, however, although, though, except, whereas, while, yet, apart|aside from, other than, besides,
    despite, because, nevertheless, and with, positive for, setting|background of, otherwise]
  which: [which, who, that]
  clause_start: [there is|are|was|were|has|have|remains, it|he|she|they is|are|was|were|has|have|had|does|did]
  verb: [is|are|was|were|has|have|had|shows|showed|reveals|revealed|demonstrates|remains|persists|appears|measures,
    seen|noted|present|identified]
  and: [and, as well as]
  or: [or, and/or]
  with: [with, accompanied by, accompanying, causing]
  preposition: [in, within, at, on, of, from, around, along, inside, involving, throughout, into, between, to]
  article: [a, an]
  definite: [the, this, these, its]
  # The site that follows is beside the finding, not where it is.
  neighbour: [adjacent|next|close|secondary|due to, abutting, near, compressing, displacing]
  earlier: [previously, previous, prior, formerly, increased|decreased|grown|up|down|enlarged from]
  distance: [above, below, away, proximal|distal to]

# What each word adds to the burden of a plain mention. The highest value on each scale counts.
burden:
  severity:
    trace|tiny|punctate|trivial|minute|smear*|micronodul*: -1.2
    minimal*|millimetric|milimetric|slight*|subtle|faint|scant: -0.9
    small|mild|mildly|subcentimeter|subcentimetre|subcentimetric: -0.5
    small|mild to moderate*: 0.1
    small|mild moderate*: 0.1
    moderate|moderately|medium: 0.5
    moderate* to large|severe*|marked*: 0.9
    moderate* large|severe*: 0.9
    large|severe|severely|marked|markedly|advanced|bulky|gross|heavy|heavily: 1.3
    very large|severe: 1.8
    massive|massively|huge|giant: 1.8
  count:
    one|single|solitary: 0
    two|couple: 0.2
    three|few: 0.4
    four|five|several: 0.5
    multiple|many: 0.8
    large number: 0.8
    numerous: 1.0
    innumerable|countless: 1.3
  extent:
    focal|focally|localized|localised|subsegmental: -0.3
    patchy|scattered: 0.2
    bilateral|bilaterally|bibasilar|bibasal|both: 0.3
    multifocal|multilobar: 0.5
    diffuse|diffusely|widespread|extensive|extensively|generalized|generalised: 0.8
  change:
    regress*|improv*|decreasing|smaller|resolving: -0.2
    progress*|worse*|increasing|enlarging|growing: 0.2

sites:
  lung: [lung, pulmonary, intrapulmonary, upper|middle|lower lobe, lingula*, rul|rml|rll|lul|lll, subpleural,
    pleuroparenchymal, pleural parenchymal, pleural|pleura based, fissur*, perifissural, centrilobular|centriacinar,
    paraseptal, interlobular, airspace, alveolar, apicoposterior, laterobasal|posterobasal|mediobasal|anterobasal]
  pleura: [pleura|pleural|pleurae, hemithorax|hemithoraces, costophrenic]
  airway: [bronchus|bronchi|bronchial|bronchiol*, peribronch*, endobronchial, airway]
  trachea: [trachea|tracheal|tracheobronchial]
  heart: [heart, cardiac, cardiothoracic, ctr|cto, atrium|atria|atrial, ventricle|ventricular, myocardi*]
  valve: [aortic|mitral|tricuspid valve|valvular|annulus|annular|leaflet, valve|valvular|mitral]
  pericardium: [pericardi*]
  coronary: [coronary, coronary artery|arterial|vascular, lad|rca|lcx|circumflex,
    anterior descending, descending|circumflex artery]
  aorta: [aorta|aortic, arch|arcus]
  artery: [artery|arterial, vascular, vessel, supraaortic, carotid, subclavian, brachiocephalic]
  pulmonary artery: [pulmonary artery|arterial|trunk|conus|vein]
  esophagus: [esophag*|oesophag*, gastroesophageal|paraesophageal, hiatus|hiatal]
  mediastinum: [mediastin*, paratracheal|pretracheal|prevascular|subcarinal|aortopulmonary|aorticopulmonary, thymus|thymic]
  hilum: [hilum|hilus|hila|hilar]
  lymph node: [lymph node]
  thyroid: [thyroid*, thyroid upper|lower lobe|pole, upper|lower lobe of the thyroid]
  neck: [neck, supraclavicular, cervical]
  breast: [breast, mammary, retroareolar]
  chest wall: [chest wall, subcutaneous, skin, axilla|axillae|axillary, muscle]
  bone: [bone|bony|osseous, rib, vertebra*, spine, sternum, clavicle, scapula, humer*, joint, shoulder, schmorl*]
  liver: [liver, hepatic]
  gallbladder: [gallbladder, gall bladder]
  spleen: [spleen, splenic]
  pancreas: [pancrea*]
  adrenal: [adrenal, suprarenal|surrenal]
  kidney: [kidney, renal, perinephric|perirenal]
  abdomen: [abdomen|intraabdominal|abdominal, perihepatic|perisplenic|peripancreatic, peritone*|retroperitone*,
    mesenter*, omentum|omental, pelvis|pelvic, stomach|gastric, bowel|colon]

organs:
  lung: [lung, pleura, airway]
  heart: [heart, pericardium, coronary, valve]
  esophagus: [esophagus]
  aorta: [aorta]

findings:
  Medical material:
    terms: ["*catheter*", stent*, pacemaker, pace maker, defibrillator, icd|aicd|picc, port, electrode, prosthes*|prosthetic,
      breast|silicone implant, suture*, clip, staple, cerclage, wire, hardware, screw, cannula, drain, tracheostomy, tube,
      central venous line, central line, surgical|fixation|osteosynthesis material, valve replacement, foreign body, peg]
    ignore: [fallopian|uterine tube]
    rules:
      - {terms: [implant], sites: [breast, bone, heart, valve]}
  Arterial wall calcification:
    typical_mm: 20
    organ: aorta
    aliases: [aortic calcification]
    rules:
      - terms: [calcif*, atherom*, atherosclero*]
        sites: [aorta, artery]
  Cardiomegaly:
    typical_mm: 160
    organ: heart
    rules:
      - terms: [enlarged|enlargement|increased|increase|larger]
        near: [heart, cardiac, cardiothoracic, ctr|cto]
        sites: [heart]
      - terms: [normal|natural|unremarkable]
        near: [heart size|contour, heart is, cardiac size]
        means: absent
  Pericardial effusion:
    typical_mm: 12
    organ: heart
    terms: [hemopericardium]
    rules:
      - {terms: [effusion], sites: [pericardium, heart]}
      - {terms: [fluid], sites: [pericardium], not_near: [recess]}
  Coronary artery wall calcification:
    organ: heart
    aliases: [coronary calcification, coronary artery calcification]
    rules:
      - terms: [calcif*, calcium, atherom*, atherosclero*]
        sites: [coronary]
  Hiatal hernia:
    typical_mm: 40
    organ: esophagus
    aliases: [hiatus hernia]
    rules:
      - terms: [hernia*]
        near: [hiatal|hiatus|sliding|paraesophageal|esophag*|oesophag*|gastroesophageal]
  Lymphadenopathy:
    typical_mm: 12
    terms: [adenopathy, lymphadenomegaly]
    rules:
      - terms: [lymph node, lap]
        not_near: [intrapulmonary|intraparenchymal|subpleural|perifissural, normal|unremarkable|nonenlarged, not|non enlarged,
          not pathologically enlarged]
        means: implied
      - terms: [node]
        near: [enlarged|enlargement|enlarging|bulky|necrotic]
        means: implied
  Emphysema:
    organ: lung
    terms: [emphysem*]
    sites: [lung, pleura, airway, hilum, unstated]
    ignore: [subcutaneous|mediastinal|surgical|tissue|wall emphysem*, emphysematous cholecystitis|pyelonephritis]
  Atelectasis:
    typical_mm: 30
    organ: lung
    terms: [atelecta*, microatelecta*]
    ignore: [fibro atelecta*]
    rules:
      - {terms: [collapse|collapsed], sites: [lung]}
  Lung nodule:
    organ: lung
    aliases: [pulmonary nodule]
    rules:
      - terms: [nodule, micronodule, nodular lesion|density|opacity]
        sites: [lung, pleura]
      - terms: [nodule, micronodule, nodular lesion]
        sites: [unstated]
        not_near: [hypodense|hypoechoic|hypoattenuating]
  Lung opacity:
    typical_mm: 25
    organ: lung
    aliases: [pulmonary opacity]
    ignore: [ground glass nodule, acinar|micronodular opacity, contrast|vascular|arterial opacification]
    rules:
      - terms: [ground glass, groundglass, ggo, opacity|opacification]
        sites: [lung, pleura, airway, unstated]
      - terms: [density increase, increase in density, increased density|attenuation, linear|dependent|nodular density]
        sites: [lung]
        not_near: [sequel*|fibro*|pleuroparenchymal|consolidat*, pleural parenchymal]
  Pulmonary fibrotic sequela:
    organ: lung
    aliases: [pulmonary fibrosis, lung fibrosis]
    rules:
      - terms: [sequel*, fibrotic|fibrosis, scar|scarring, fibroatel*, fibro atelecta*, pleuroparenchymal band|density,
          parenchymal band]
        sites: [lung, pleura, unstated]
  Pleural effusion:
    typical_mm: 25
    organ: lung
    terms: [hydrothorax, hemothorax, hydropneumothorax]
    rules:
      - terms: [effusion]
        sites: [pleura, lung, unstated]
      - terms: [fluid]
        sites: [pleura]
  Mosaic attenuation pattern:
    organ: lung
    aliases: [mosaic attenuation]
    terms: [mosaic]
  Peribronchial thickening:
    organ: lung
    aliases: [bronchial wall thickening]
    rules:
      - terms: [thick*, cuffing]
        near: [peribronch*]
        not_near: [normal]
      - terms: [thickening|thickened]
        near: [bronchial|airway wall]
  Consolidation:
    typical_mm: 40
    organ: lung
    terms: [consolidat*]
  Bronchiectasis:
    organ: lung
    terms: [bronchiecta*]
    rules:
      - {terms: [ectasia|ectatic], sites: [airway]}
  Interlobular septal thickening:
    organ: lung
    aliases: [septal thickening]
    rules:
      - terms: [thick*, prominen*, clarification]
        near: [interlobular, septal|septa|interseptal]
        not_near: [normal, interventricular|interatrial|nasal]
        sites: [lung, pleura, airway, unstated]

  # Other common findings in the chest.
  Pneumothorax:
    typical_mm: 20
    organ: lung
    terms: ["*pneumothorax", pneumothoraces]
  Pneumonia:
    organ: lung
    terms: [bronchopneumonia, pneumonic]
  Pulmonary edema:
    organ: lung
    aliases: [pulmonary oedema]
    rules:
      - {terms: [edema|oedema], sites: [lung, unstated]}
  Pulmonary embolism:
    organ: lung
    rules:
      - {terms: [embolism|embolus|emboli|thromboembol*], sites: [lung, pulmonary artery, artery, unstated]}
  Lung mass:
    typical_mm: 45
    organ: lung
    aliases: [pulmonary mass]
    ignore: [mass effect|like]
    rules:
      - {terms: [mass], sites: [lung]}
  Pleural thickening:
    organ: lung
    rules:
      - {terms: [thickening|thickened], sites: [pleura]}

  # What is said of a nodule.
  Calcification:
    organ: lung
    terms: [calcif*]
    rules:
      - {terms: [noncalcified|uncalcified], means: absent}
  Ground-glass opacity:
    organ: lung
    aliases: [ground glass]
    terms: [groundglass, ggo]
  Spiculation:
    organ: lung
    terms: [spicul*]
    sites: [lung, pleura, unstated]
  Lobulation:
    organ: lung
    terms: [lobulat*]
    sites: [lung, pleura, unstated]
  Malignancy:
    organ: lung
    terms: [malignan*, cancer, "*carcinoma"]
    rules:
      - {terms: [benign], means: absent}
      - {terms: [indeterminate], means: uncertain}

hints:
  normal: [normal, unremarkable, clear, natural, no acute|abnormality|pathology, negative study|exam|examination|ct]
  # Said only of something that is there.
  continuing: [stable|unchanged|persistent|new|increasing|decreasing|worsening|improving|residual]
  seen: [present|persists|remains]
  previously: [previous|previously|prior]
  side: [left|right]
  refers_back: [it, they, largest, larger, inside, this|these measures|contains]
  # Not findings, but a size or a grade beside one of these is its own.
  lesion: [mass, cyst, lesion, edema|oedema, fracture, aneurysm, bulla|bullae|bleb, cavity, granuloma, stone|calculus,
    hernia, thickening, infiltrat*, ascites, node, metastas*, tumor|tumour, dilatation|dilation, stenosis, scoliosis]
  # Common in other languages' reports, and not words of English.
  foreign:
    - der|und|kein|keine|keinen|nicht|mit|ohne|ein|eine|rechts|nachweis
    - de|la|le|du|et|pas|sans|une|avec|dans|aucun|aucune|droit|gauche|pulmonaire
    - el|los|del|se|sin|con|una|en|derrame|pulmonar|derecho|izquierdo|hay
    - di|della|nel|senza|sono|polmonare|sem|nao|uma|geen|het|een|ingen|och|bez|nie
    - ve|bir|iki|ile|izlendi|izlenmedi|izlenmektedir|saptanmadi|akciger|kalp
