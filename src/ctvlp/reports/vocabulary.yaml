# The default vocabulary: English chest CT. docs/data/reports.md explains each table.
#
# A phrase is matched word by word, whatever its case, hyphens or plural -s.
# `a|b` is either word, and `*` at a word's start or end stands for any letters.
format_version: 1
region: chest

sections:
  describing:
    findings: [report, description, result, observations, interpretation, ct findings, imaging findings,
      technique and findings, additional findings, other findings, incidental findings]
    impression: [conclusion, opinion, summary, assessment, final impression, findings and impression,
      findings/impression, impression and recommendation, impression/recommendation]
    addendum: [addenda, correction, amendment, addendum report, supplementary report, amended report, erratum]
  context:
    history: [clinical history, hx, clinical information, clinical info, clinical data, clinical details, clinical,
      clinical notes, clinical findings, patient history, medical history]
    indication: [clinical indication, reason, reason for exam, reason for examination, reason for study,
      reason for the exam, clinical question, question, referral, preliminary diagnosis, indication for exam]
    technique: [protocol, procedure, exam, examination, study, contrast, radiation dose, dose, exam type, exam description,
      study description, type of exam, iv contrast, oral contrast, method, limitations]
    comparison: [comparison study, prior study, priors]
    recommendation: [advice, follow-up, reference, guidelines, key, legend, lung-rads key, lung-rads categories,
      fleischner guidelines, fleischner society guidelines, fleischner society recommendations, disclaimer]

# Where cues overlap, the one that starts first wins, and then the longest.
cues:
  # Denies the rest of its clause.
  negation_before: [no|without|neither|nor|never|nil|nothing|excludes|denies|denied|deny|denying, w/o,
    pertinent|relevant|notable|significant negatives, negative|neg for,
    negative ct|cta|ctpa|study|exam|examination|scan for, interval resolution|removal|resection|evacuation of,
    post|p|after|following|prior resection|repair|excision of, status post resection|repair|excision of,
    wedge|complete resection of, free|clear of|from, absence|lack|resolution|removal|clearance|clearing of,
    no|without evidence|sign|finding of|for, ruled out for, rather than, instead of, unlikely to, is|are unlikely to,
    not in any, no recurrence|reaccumulation|return of,
    no increase in *bronch*|wall|density|attenuation|heart|cardiac|septal|interlobular]
  # Denies the next few words only.
  negation_adjacent: [not, resolved, no longer]
  negation_prefix: [non]
  # Denies the words just before it.
  negation_suffix: [repair|repaired|resection|removal|removed|excision|resolution]
  # Denies its subject.
  negation_after: [is|are|has|have gone, now|completely gone, has|have no correlate|counterpart,
    has|have no ct|current|definite correlate, without correlate, without a|ct correlate, has|have *ly resolved|cleared,
    is|are|was|were doubtful|improbable, has|have|had been repaired|evacuated|withdrawn|extracted|discontinued|excised,
    was|were resected|repaired|evacuated|withdrawn|excised,
    has|have since|both|all|now|*ly been removed|resected|repaired|withdrawn,
    is|are|was|were|has|have resolved|disappeared|cleared|removed|absent|negative|excluded,
    has|have|had been removed|excluded|resected,
    completely|fully|entirely|totally|now|since resolved|regressed|disappeared|cleared|removed, ruled out,
    absent|none|unlikely|disappeared]
  hedge_before: [possible|possibly|questionable|equivocal|perhaps|maybe|may|might|could|query|potential|potentially,
    differential|borderline|whether|question, question|possibility of, less likely, indeterminate|equivocal|nondiagnostic|inconclusive for,
    is|are equivocal|questionable|nondiagnostic for,
    indeterminate|equivocal|nondiagnostic|inconclusive study|exam|examination|scan|findings|evaluation for,
    non|not diagnostic for, non|not diagnostic study|exam|examination|evaluation for, correlate|correlation,
    correlate|correlation *ly to exclude, correlate|correlation to exclude, whether there|it is|are, unclear|uncertain if,
    unclear|uncertain if there|it is|are, not clear|certain whether|if, possible that there|it is|are,
    considerations|possibilities include, can be seen with|in, can represent|reflect]
  hedge_after: [is|are|remains possible|questionable|equivocal|uncertain|questioned,
    may|might|could be present|considered, in|within|on|enters the differential,
    is|are|remains in|within|on the differential, is|are|remains a|another consideration|possibility|concern,
    is|are|remains a|another differential|diagnostic consideration|possibility, is|are also a consideration|possibility,
    is|are also possible, should|must be considered, should|could|may also be considered, is|are less likely,
    could|may|can have a similar appearance, could|may|can have this appearance]
  versus: [versus|vs]
  # Affirms, with less confidence.
  likely: [likely|probable|probably|presumed|presumably|suspected|suggesting|suggests|favored|favoured,
    suspicious|concerning|worrisome|concern for, suggestive|suspicion of, in favor|favour of]
  # Not a statement about this scan: history, a question, advice.
  aside_before: [history|hx of, h/o, r/o, rule out, to exclude,
    evaluate|assess|evaluation|assessment|screening|screen|monitor for, risk of|for, if, family history, surveillance for,
    if there is|are, mother|father|sister|brother|sibling|parent|grandmother|grandfather|aunt|uncle|son|familial,
    fhx|pmh|pmhx, eval|workup|referred|ordered|requested|performed|obtained|protocoled|tailored|optimized|timed for,
    to evaluate|assess|detect, look|looking|check|search|watch for,
    adequate|sufficient|satisfactory|diagnostic|suboptimal|inadequate|insufficient|limited|insensitive|sensitive|sensitivity|optimal for,
    adequate|diagnostic|satisfactory|suboptimal|limited study|exam|examination|quality|opacification|bolus for,
    detection|exclusion of, in|for|at detecting, ability to, treated|hospitalized|admitted for,
    mother|father|sister|brother|sibling|parent has|had, reported|clinical|established|carries diagnosis of,
    carries a diagnosis of, conspicuity|visibility of, may|could|might|can be missed|obscured]
  # Advice and remarks on the technique. They are asides too, unless about "the nodule" or "a 6 mm nodule".
  advice: [recommend*|advise*|guideline|guidance|fleischner|category|consider, evaluation|assessment|visualization of,
    limits|limiting|precludes|precluding|degrades, may|could|might|can obscure|mask|hide|mimic|simulate,
    in patients with]
  aside_after: [should|must be excluded, to be excluded,
    may|could|might|can be missed|obscured|occult, may|might not be visible|seen|apparent|evident|detected|detectable,
    is|are best|better evaluated|assessed|detected, in the family, in a|his|her mother|father|sibling|brother|sister]
  # Says that nothing is known of what follows, or of its subject.
  unassessed_before: [no images|imaging|views|coverage of, nondiagnostic, non diagnostic]
  unassessed_after: [is|are|was|were nondiagnostic|uninterpretable|unassessable|nonevaluable, is|are|was|were non|not diagnostic,
    outside|beyond the field|scan|scanned|imaged, excluded from the, is|are|was|were excluded from]
  # Looks like a denial, but speaks of something that is there.
  neutral: [no|without change|increase|decrease|difference|growth|progression|regression|improvement|worsening,
    no|without significant|interval|appreciable|substantial|definite|obvious|marked|noticeable change|increase|decrease|difference|growth|progression|regression|improvement,
    no|without significant|appreciable|substantial interval change|increase|decrease|growth,
    not|yet|quite|almost|somewhat|part|partially|partly|minimally|nearly|largely|mostly|incompletely|only|slightly|barely|hardly|mildly|moderately|substantially|significantly resolved|cleared|disappeared,
    not|almost|nearly completely|fully|entirely resolved|regressed|cleared|disappeared,
    partial|incomplete|near resolution|clearing|resection|evacuation of, partial|incomplete|near interval resolution of,
    has|have partially|partly|minimally|nearly|largely|mostly|incompletely|only|slightly|barely|hardly|mildly|moderately|substantially|significantly resolved|cleared,
    near|almost|nearly complete resolution of]
  # Looks like a cue or a grade, but is neither.
  plain: [de novo, en face|bloc, image|series|slice|segment|rib no,
    not only|exceed*|reach*, without contrast, without iv|intravenous contrast, small|large airway|vessel|bowel|cell|intestine,
    diagnostic of, not well, in question, if any, bronchogram, the following, consistent|compatible|keeping with]
  clause_break: [but, however, although, though, except, whereas, while, yet, apart|aside from, other than, besides,
    despite, because, nevertheless, and with, positive for, save for, with the exception of, setting|background of, otherwise,
    whilst|albeit|since|after|following|notwithstanding|meanwhile|additionally|moreover|furthermore|plus|amid|so|therefore|hence|thus|merely, status post, in spite of, in the presence of, in addition]
  which: [which|who|that|whose|where]
  clause_start: [there is|are|was|were|has|have|remains|remain|appears|seems, it|he|she|they is|are|was|were|has|have|had|does|did]
  verb: [is|are|was|were|has|have|had|do|does|did|shows|showed|reveals|revealed|demonstrates|contains|measures,
    remains|persists|appears|looks|seems|lies|represents|reflects, seen|noted|present|identified|observed|detected|demonstrated|evident]
  and: [and, as well as, along|together with]
  or: [or, and/or]
  with: [with, accompanied by, accompanying|causing|containing, resulting in]
  preposition: [in, within, at, on, of, from, around, along, inside, involving, throughout, into, between, to]
  article: [a, an]
  definite: [the, this, these, its]
  # The site that follows is beside the finding, not where it is.
  neighbour: [adjacent|next|close|secondary|due|relative to, abutting|abuts, near, compressing, displacing,
    overlying|overlies|underlying|beneath|behind|bordering|contacting|indenting|reaching|reaches|projecting, tracking|extending along|to|into|toward, to|reaching the level of,
    anterior|posterior|lateral|medial|superior|inferior|deep to]
  earlier: [previously, previous, prior, formerly, increased|decreased|grown|up|down|enlarged from]
  distance: [above, below, away, proximal|distal to]

# The cue that a word makes after a negator, with any auxiliaries and adverbs between: "cannot be entirely excluded".
negated:
  negation_before: [have|had|having|show|reveal|demonstrate|see|identify|detect|find|report|exhibit|contain|suggest|indicate|represent,
    complain*|experience|develop|meet|meeting|fulfill|satisfy|believe|think|appreciate|any|like, be a|an|any,
    associated|accompanied|complicated|suggestive|suspicious|consistent|compatible|typical]
  negation_after: [observed|detected|seen|present|identified|found|noted|visualized|visualised|visible|evident|apparent|shown,
    appreciated|appreciable|demonstrated|suspected|monitored|encountered|distinguished|selected|confirmed|detectable,
    discernible|perceptible|conspicuous|redemonstrated|reproduced|reidentified|recurred|reaccumulated|persist|exists,
    likely|favored|favoured|supported|suggested, re demonstrated|identified, a feature]
  hedge_before: [exclude, rule out]
  hedge_after: [excluded, ruled out]
  neutral: [changed|change|grown|resolve|resolved|clear|cleared|improve|improved|progressed|worsened, increased|decreased in size|number,
    previously seen|present|observed|identified|visualized|noted|detected]
  aside_after: [assessed|evaluated *ly]
  unassessed_before: [assess|evaluate|comment]
  unassessed_after: [assessed|evaluated|assessable|evaluable|imaged|included|scanned|covered|examined|interpretable, well seen|visualized|visualised|assessed|evaluated]

# What each word adds to the burden of a plain mention. The highest value on each scale counts.
burden:
  severity: {trace|tiny|punctate|trivial|minute|smear*|micronodul*: -1.2,
    minimal*|millimetric|milimetric|slight*|subtle|faint|scant: -0.9,
    small|mild|mildly|subcentimeter|subcentimetre|subcentimetric: -0.5, small|mild to moderate*: 0.1,
    small|mild moderate*: 0.1, moderate|moderately|medium: 0.5, moderate* to large|severe*|marked*: 0.9,
    moderate* large|severe*: 0.9, large|severe|severely|marked|markedly|advanced|bulky|gross|heavy|heavily: 1.3,
    very large|severe: 1.8, massive|massively|huge|giant: 1.8}
  count: {one|single|solitary: 0, two|couple: 0.2, three|few: 0.4, four|five|several: 0.5, multiple|many: 0.8,
    large number: 0.8, numerous: 1.0, innumerable|countless: 1.3}
  extent: {focal|focally|localized|localised|subsegmental: -0.3, patchy|scattered: 0.2,
    bilateral|bilaterally|bibasilar|bibasal|both: 0.3, multifocal|multilobar: 0.5,
    diffuse|diffusely|widespread|extensive|extensively|generalized|generalised: 0.8}
  change: {regress*|improv*|decreasing|smaller|resolving: -0.2, progress*|worse*|increasing|enlarging|growing: 0.2}

sides:
  left: [left|lt|lul|lll|luq|llq|lingula*|leftward]
  right: [right|rt|rul|rml|rll|ruq|rlq|rightward]
  bilateral: [bilateral|bilaterally|bibasilar|bibasal|biapical|bifrontal|both]

# Words that tell what was scanned. Those at a region's edge turn up in scans of its neighbours too.
regions:
  chest:
    core: [chest|thorax|ctpa|hrct, upper lobe, rul|lul, mediastin*|cardiomediastinal, trachea|paratracheal|subcarinal|carina,
      axilla|axillae|axillary, aortic arch, ascending aorta, pulmonary artery|embolism|embolus|emboli|angiogram, great vessels,
      central airways, cardiopulmonary|intrathoracic]
    edge: [lung|pulmonary, pleura|pleural, heart|cardiac|cardiomegaly|pericardi*|coronary, lower|middle lobe, lingula*,
      lower|inferior chest|thorax|mediastinum, chest base|wall|tube, bronch*, emphysem*, atelecta*, consolidat*,
      pneumonia|pneumothorax, ground glass]
  abdomen:
    core: [abdomen|abdominopelvic|urogram|enterography, pelvis|pelvic, appendix|appendicitis|appendiceal|appendectomy,
      urinary bladder, ureter|ureteral|ureteric, uterus|adnexa*|ovary|ovarian, prostat*, rectum|sigmoid|cecum|ileum,
      iliac|inguinal, small bowel]
    edge: [upper|visualized|imaged|included|superior abdomen, abdominal|intraabdominal, renal pelvis, liver|hepat*,
      spleen|splen*, pancrea*, gallbladder|gallstone|cholelithiasis|biliary, adrenal, kidney|renal|hydronephrosis|nephrolithiasis,
      bowel|colon|stomach, bladder, ascites, mesenter*|retroperitone*|peritone*, diverticul*,
      head of the pancreas]
  head:
    core: [brain|intracranial|cerebr*|cerebell*|calvari*, ct head, head ct|cta, of the head, subdural|subarachnoid, midline shift,
      hydrocephalus, sulci|sulcal|cistern, white|gray|grey matter, gray|grey white, basal ganglia, extra axial,
      frontal|parietal|temporal|occipital lobe, lateral|third|fourth ventricle, the ventricles are|appear, ventricular system,
      territorial|lacunar|encephalomalacia|intraventricular, mca|pca|aca territory]
    edge: [skull|scalp, paranasal, orbit, of the head of, base of the brain]
  other:
    core: [knee|ankle|wrist|elbow|tibia*|fibula*|patella*|menisc*|calcane*|metatars*|metacarp*, ct neck, neck ct, of the neck,
      ct cervical|lumbar|thoracic spine, of the cervical|lumbar spine, larynx|epiglottis|oropharynx|nasopharynx|parotid|submandibular,
      maxillofacial|mandible]
    edge: [foramina*|facet|disc|disk|lordosis|subluxation|dislocation, spinal canal, ligament|tendon]

sites:
  lung: [lung, pulmonary, intrapulmonary, left|right apex|base, apices|biapical|bibasilar, peribronchovascular, upper|middle|lower lobe, lingula*, rul|rml|rll|lul|lll, subpleural,
    pleuroparenchymal, pleural parenchymal, pleural|pleura based, fissur*, perifissural, centrilobular|centriacinar,
    paraseptal, interlobular, airspace, alveolar, apicoposterior, laterobasal|posterobasal|mediobasal|anterobasal]
  pleura: [parapneumonic|subpulmonic, pleura|pleural|pleurae, hemithorax|hemithoraces, costophrenic]
  airway: [bronchus|bronchi|bronchial|bronchiol*, peribronch*, endobronchial, airway]
  trachea: [trachea|tracheal|tracheobronchial]
  heart: [heart, cardiac, cardiothoracic, ctr|cto, atrium|atria|atrial, ventricle|ventricular, myocardi*]
  valve: [aortic|mitral|tricuspid valve|valvular|annulus|annular|leaflet, valve|valvular|mitral]
  pericardium: [pericardi*]
  coronary: [coronary, coronary artery|arterial|vascular, lad|rca|lcx|circumflex,
    anterior descending, descending|circumflex artery]
  aorta: [aorta|aortic, arch|arcus]
  artery: [artery|arterial, vascular, vessel, supraaortic, carotid, subclavian, brachiocephalic]
  pulmonary artery: [pulmonary artery|arterial|trunk|conus|vein, segmental|subsegmental|lobar|interlobar artery|arterial|branch]
  esophagus: [esophag*|oesophag*, gastroesophageal|paraesophageal, hiatus|hiatal]
  mediastinum: [mediastin*, paratracheal|pretracheal|prevascular|subcarinal|aortopulmonary|aorticopulmonary, thymus|thymic]
  hilum: [hilum|hilus|hila|hilar]
  lymph node: [lymph node]
  thyroid: [thyroid*|goiter|goitre, thyroid upper|lower lobe|pole, upper|lower lobe of the thyroid]
  neck: [neck, supraclavicular, cervical]
  breast: [breast, mammary, retroareolar]
  chest wall: [chest wall, subcutaneous, skin, axilla|axillae|axillary, muscle]
  bone: [bone|bony|osseous, rib, vertebra*, spine, sternum, clavicle, scapula, humer*, joint, shoulder, schmorl*,
    glenohumeral, knee|hip|elbow|*patellar]
  liver: [liver, hepatic]
  gallbladder: [gallbladder, gall bladder]
  spleen: [spleen, splenic]
  pancreas: [pancrea*]
  adrenal: [adrenal, suprarenal|surrenal]
  kidney: [kidney, renal, perinephric|perirenal]
  abdomen: [abdomen|intraabdominal|abdominal, perihepatic|perisplenic|peripancreatic, peritone*|retroperitone*,
    mesenter*, omentum|omental, pelvis|pelvic, stomach|gastric, bowel|colon]
  bladder: [bladder]
  reproductive: [uterus|uterine, ovary|ovarian, adnexa*, prostat*, scrot*]
  face: [mastoid*, middle ear, paranasal, maxillary|ethmoid*|sphenoid|frontal sinus, parotid, orbit|orbital]
  brain: [brain, cerebr*, intracranial, subdural]

organs: {lung: [lung, pleura, airway], heart: [heart, pericardium, coronary, valve], esophagus: [esophagus],
  aorta: [aorta]}

findings:
  Medical material: {terms: ["*catheter*", stent*, pacemaker, pace maker, defibrillator, icd|aicd|picc, port, electrode,
    prosthes*|prosthetic, breast|silicone implant, suture*, clip, staple, cerclage, wire, hardware, screw, cannula, drain,
    tracheostomy, tube, central venous line, central line, surgical|fixation|osteosynthesis material, valve replacement,
    foreign body, peg, portacath|mediport, picc line, ett|ngt, loop recorder, pacer, pacing lead, ivc filter, tavr,
    sternotomy wire], ignore: [fallopian|uterine|eustachian|ray tube,
    tube current|voltage|potential|output|rotation|modulation|setting|ma|kv|kvp|mas, icd 9|10|code], rules: [
    {terms: [implant], sites: [breast, bone, heart, valve]}]}
  Arterial wall calcification: {typical_mm: 20, organ: aorta, aliases: [aortic calcification],
    ignore: [calcified granuloma|node|nodule|lymph], rules: [
    {terms: [calcif*, atherom*, atherosclero*], sites: [aorta, artery]}]}
  Cardiomegaly: {typical_mm: 160, organ: heart, rules: [
    {terms: [enlarged|enlargement|increased|increase|larger], near: [heart, cardiac, cardiothoracic, ctr|cto,
      multichamber, four chamber],
      not_near: [heart|cardiac|ventricular|atrial|filling pressure|strain|rate|output|failure|motion|dysfunction|load|fat|activity|uptake,
      "*cardial fat|fluid", pressure in|within|on|of, around|surrounding the heart], sites: [heart]},
    {terms: [heart|size|silhouette is|appears|looks|remains|seems large|big|prominent,
      heart|size|silhouette is|appears|looks|remains|seems *ly|again|still|somewhat|quite|very large|big|prominent,
      heart|size|silhouette is|appears|looks|remains again|still|also *ly large, large|big heart, heart large,
      dilated heart, heart is dilated, heart is *ly dilated], near: [heart, cardiac], not_near: [heart border|failure]},
    {terms: [borderline], near: [heart size|is], means: uncertain},
    {terms: [normal|natural|unremarkable], near: [heart size|contour, heart is, cardiac size], means: absent}]}
  Pericardial effusion: {typical_mm: 12, organ: heart, terms: [hemopericardium],
    ignore: [physiologic* pericardial effusion], rules: [
    {terms: [effusion], sites: [pericardium]},
    {terms: [effusion], sites: [heart], skip_sites: [heart], not_near: [bilateral|left|right]},
    {terms: [effusion|fluid], near: [around|surrounding|surrounds the heart]},
    {terms: [fluid], sites: [pericardium], not_near: [recess, physiologic*, normal amount|volume|quantity]},
    {terms: [fluid], sites: [pericardium], near: [physiologic*, normal amount|volume|quantity], means: absent}]}
  Coronary artery wall calcification: {organ: heart, aliases: [coronary calcification, coronary artery calcification],
    rules: [
    {terms: [calcif*, calcium, atherom*, atherosclero*], sites: [coronary]},
    {terms: [calcium score, agatston, cac score], sites: [coronary, heart, unstated]}]}
  Hiatal hernia: {typical_mm: 40, organ: esophagus, aliases: [hiatus hernia], rules: [
    {terms: [hernia*], near: [hiatal|hiatus|sliding|paraesophageal|esophag*|oesophag*|gastroesophageal]}]}
  Lymphadenopathy: {typical_mm: 12, terms: [adenopathy, lymphadenomegaly], ignore: [lymph node station], rules: [
    {terms: [lymph node, lap], not_near: [intrapulmonary|intraparenchymal|subpleural|perifissural,
      normal|unremarkable|nonenlarged, not|non enlarged, not pathologically enlarged, not meet|meeting|exceed, short of,
      below|under the size|threshold, below threshold|size, not significant|pathologic*|suspicious, too small,
      do|does not reach, by size|ct criteria, by ct size, subthreshold, size criteria|threshold], means: implied},
    {terms: [node], near: [pathologic|pathologically, meet|meets|meeting|exceeds|exceeding size|ct|criteria],
      not_near: [not|none|nor], means: implied},
    {terms: [node], sites: [mediastinum, hilum], near: [prominent], not_near: [not|none|nor|subcentimet*|nonspecific],
      means: implied},
    {terms: [node], near: [enlarged|enlargement|enlarging|bulky|necrotic], not_near: [criteria|criterion|threshold for],
      means: overriding}]}
  Emphysema: {organ: lung, terms: [emphysem*], sites: [lung, pleura, airway, hilum, unstated],
    ignore: [subcutaneous|mediastinal|surgical|tissue|wall emphysem*, emphysematous *itis]}
  Atelectasis: {typical_mm: 30, organ: lung, terms: [atelecta*, microatelecta*], ignore: [fibro atelecta*], rules: [
    {terms: [collapse|collapsed], sites: [lung]}]}
  Lung nodule: {organ: lung, aliases: [pulmonary nodule], rules: [
    {terms: [nodule, micronodule, nodular lesion], sites: [lung, pleura]},
    {terms: [nodular density|opacity], sites: [lung, pleura], near: ["*mm|*cm|*metric|subcentimet*"]},
    {terms: [metastasis|metastases], sites: [lung]},
    {terms: [nodule, micronodule, nodular lesion], sites: [unstated], skip_sites: [aorta, artery, pulmonary artery, heart,
      coronary], not_near: [hypodense|hypoechoic|hypoattenuating]}]}
  Lung opacity: {typical_mm: 25, organ: lung, aliases: [pulmonary opacity], ignore: [ground glass nodule,
    acinar|micronodular opacity, "*nodular infiltrate", contrast|vascular|arterial opacification], rules: [
    {terms: [ground glass, groundglass, ggo, opacity|opacification, airspace|alveolar disease|process, air space disease,
      infiltrate], sites: [lung, pleura, airway, unstated]},
    {terms: [density increase, increase in density, increased density|attenuation, linear|dependent|nodular density],
      sites: [lung], not_near: [sequel*|fibro*|pleuroparenchymal|consolidat*, pleural parenchymal]}]}
  Pulmonary fibrotic sequela: {organ: lung, aliases: [pulmonary fibrosis, lung fibrosis], rules: [
    {terms: [sequel*, fibrotic|fibrosis, scar|scarring, fibroatel*, fibro atelecta*, pleuroparenchymal band|density,
      parenchymal band, honeycomb*, uip, usual interstitial], sites: [lung, pleura, unstated]}]}
  Pleural effusion: {typical_mm: 25, organ: lung, terms: [hydrothorax, hemothorax|haemothorax,
    hydropneumothorax|hemopneumothorax|haemopneumothorax, chylothorax], rules: [
    {terms: [effusion], sites: [pleura, lung, unstated], skip_sites: [heart, valve, coronary, aorta, artery,
      pulmonary artery, esophagus, hilum, trachea, airway, lymph node],
      not_near: [around|surrounding|surrounds the heart]},
    {terms: [effusion], near: [bilateral, left|right effusion, left|right sided effusion], sites: [heart, mediastinum]},
    {terms: [fluid], sites: [pleura]}]}
  Mosaic attenuation pattern: {organ: lung, aliases: [mosaic attenuation], terms: [mosaic]}
  Peribronchial thickening: {organ: lung, aliases: [bronchial wall thickening], rules: [
    {terms: [thick*, cuffing], near: [peribronch*], not_near: [normal]},
    {terms: [thickening|thickened], near: [bronchial|airway wall]}]}
  Consolidation: {typical_mm: 40, organ: lung, terms: [consolidat*]}
  Bronchiectasis: {organ: lung, terms: [bronchiecta*], rules: [{terms: [ectasia|ectatic], sites: [airway]}]}
  Interlobular septal thickening: {organ: lung, aliases: [septal thickening], rules: [
    {terms: [thick*, prominen*, clarification], near: [interlobular, septal|septa|interseptal],
      not_near: [normal, interventricular|interatrial|nasal], sites: [lung, pleura, airway, unstated]}]}

  # Other common findings in the chest.
  Pneumothorax: {typical_mm: 20, organ: lung, terms: ["*pneumothorax", "*pneumothoraces", ptx|pneumo, pleural air|gas,
    air|gas in|within the pleural]}
  Pneumonia: {organ: lung, terms: [bronchopneumonia, pneumonic, pna], ignore: [interstitial pneumonia,
    interstitial|radiation|hypersensitivity|drug|induced|chemical pneumonitis], rules: [
    {terms: [pneumonitis], means: uncertain}]}
  Pulmonary edema: {organ: lung, aliases: [pulmonary oedema],
    ignore: [tissue|wall|marrow|vasogenic|periportal|extremity edema|oedema], rules: [
    {terms: [edema|oedema], sites: [lung, unstated], skip_sites: [heart, artery, pulmonary artery, aorta, pleura, hilum]}]}
  Pulmonary embolism: {organ: lung, ignore: [pe|embolism|embolus protocol|study|ct|cta|exam|technique|evaluation,
    ct|cta pe, pulmonary embolism protocol|study, prior|previous|remote pe, prior|previous|remote pulmonary embolism,
    septic|air|fat|cement embolism|embolus|emboli], rules: [
    {terms: [embolism|embolus|emboli|thromboembol*|pe|pes|pte], sites: [lung, pulmonary artery, artery, unstated],
      skip_sites: [heart]},
    {terms: [thrombus|thrombi|clot, filling defect], sites: [pulmonary artery], skip_sites: [lung]},
    {terms: [filling defect], near: [segmental|subsegmental|lobar], not_near: [bronch*|airway|mucus|mucous]},
    {terms: [clot burden, saddle thrombus|clot]}]}
  Lung mass: {typical_mm: 45, organ: lung, aliases: [pulmonary mass], ignore: [mass effect|like], rules: [
    {terms: [mass], sites: [lung]},
    {terms: [mass], sites: [unstated], near: [spiculated|cavitary|apical]},
    {terms: [mass], sites: [hilum], not_near: [nodal|node]}]}
  Pleural thickening: {organ: lung, rules: [{terms: [thickening|thickened], sites: [pleura]}]}

  # What is said of a nodule.
  Calcification: {organ: lung, terms: [calcif*], rules: [{terms: [noncalcified|uncalcified], means: absent}]}
  Ground-glass opacity: {organ: lung, aliases: [ground glass], terms: [groundglass, ggo]}
  Spiculation: {organ: lung, terms: [spicul*], sites: [lung, pleura, unstated]}
  Lobulation: {organ: lung, terms: [lobulat*], sites: [lung, pleura, unstated]}
  Malignancy: {organ: lung, terms: [malignan*, cancer, "*carcinoma"],
    ignore: [cancer screening|risk|center|centre|society], rules: [
    {terms: [benign], means: absent},
    {terms: [indeterminate], means: uncertain}]}

hints:
  negator: [not|cannot|unable|difficult|hard|impossible|fail|failed, no longer, can|could not, is|are|was|were difficult|hard|impossible]
  auxiliary: [be|been|to|possible|able|yet|felt|thought|considered|appear|seem|look]
  unchanged: [unchanged|stable, no change, no *al|significant change, no significant interval change, not changed, as before]
  nondiagnostic: [nondiagnostic|uninterpretable, non|not diagnostic]
  # In an addendum, adds to the report and corrects nothing.
  additional: [also|additional*|addition|other|another|new|further|second]
  normal: [normal, unremarkable, clear, natural, no acute|abnormality|pathology, negative|neg, patent|intact, wnl]
  # Said only of something that is there.
  continuing: [stable|unchanged|persistent|new|increasing|decreasing|worsening|improving|residual]
  seen: [present|persists|persist|remains|remain|yes|positive]
  previously: [previous|previously|prior]
  side: [left|right]
  refers_back: [it|its, they|their, largest, larger, inside, this|these measures|contains]
  exception: [except, except for, other than, apart|aside from, save, besides]
  unsure: [indeterminate|equivocal|uncertain|nondiagnostic|inconclusive]
  score: [score|agatston]
  other_exam: [prior|previous|previously|before|earlier|outside|comparison|old|older|last|baseline|initial|preceding|recent|ago,
    radiograph*|xray|cxr|film|ultrasound|sonogra*|mri|mr|pet|echo*, x ray]
  this_exam: [today|current|currently|present|now, this study|exam|examination|scan|ct, compar* to|with, in comparison, since]
  # Starts a title.
  exam: [ct|cta|ctpa|hrct|ldct|mdct, computed tomography]
  # In a label, makes a history of what follows.
  context_label: [history|hx|indication|symptom|complaint|reason|icd|dx|hpi, clinical statement|concern|context|diagnosis|problem|summary,
    admitting|admission|ordering|order|referring|referral|working|provisional|preoperative|associated|encounter|visit diagnosis|diagnoses|comment|information,
    diagnosis code, medical condition, problem list]
  # Said of the patient or the technique, not of the images.
  clinical: [known|patient|pt|pain|cough|fever|dyspnea|smoker|presents|presenting|complains|symptom|ago, year old, shortness of breath,
    obtained|performed|acquired|administered|reconstruct*|reformat*]
  # A focal lesion that names no site lies in the solid organ of the sentence before.
  focal: [nodule|mass|lesion|cyst|stone|calculus|calculi|hypodensity]
  solid_organ: [thyroid|goiter|goitre, adrenal, breast, liver|hepatic, spleen|splenic, kidney|renal, pancreas|pancreatic, gallbladder, prostate]
  # Not findings, but a size or a grade beside one of these is its own.
  lesion: [mass, cyst, lesion, edema|oedema, fracture, aneurysm, bulla|bullae|bleb, cavity, granuloma, stone|calculus,
    hernia, thickening, infiltrat*, ascites, node, metastas*, tumor|tumour, dilatation|dilation, stenosis, scoliosis,
    congestion]
  # Common in other languages' reports, and not words of English.
  foreign:
    - der|und|kein|keine|keinen|nicht|mit|ohne|ein|eine|rechts|nachweis
    - de|la|le|du|et|pas|sans|une|avec|dans|aucun|aucune|droit|gauche|pulmonaire
    - el|los|del|se|sin|con|una|en|derrame|pulmonar|derecho|izquierdo|hay
    - di|della|nel|senza|sono|polmonare|sem|nao|uma|geen|het|een|ingen|och|bez|nie
    - ve|bir|iki|ile|izlendi|izlenmedi|izlenmektedir|saptanmadi|akciger|kalp
