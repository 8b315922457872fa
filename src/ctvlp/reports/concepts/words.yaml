# The English that the concept miner knows: grammar, anatomy and word roots. It names no finding.
# Phrases are written as in ../vocabulary.yaml. Negation, sides and grades come from there.

# These end a phrase, and are no part of one.
stop: [
  be, been, being, do, does, did, can, could, may, might, will, would, should, must, cannot, not, also, again, still,
  now, then, thus, here, there,
  it, its, they, them, their, he, she, his, her, we, i, you, your, our, s, x, one, other, another, each, every, all,
  any, some, such, same, either, those, what, where, when, how,
  as, by, for, than, about, above, below, under, over, across, through, via, per, toward, towards, against, among,
  beyond, up, down, out, off, after, before, since, during, until, so, far, like,
  more, most, less, least, much, only, just, even, especially, particularly, predominantly, mainly, mostly, primarily,
  respectively, approximately, commonly, prominently,
  observ*, detect*, identif*, visuali*, visible, evident, apparent, appreciat*, demonstrat*, redemonstrat*, found,
  shown, show, showing, reveal*, note, see, monitor*, encounter*, distinguish*, select*, follow*, watched, understood,
  noteworthy,
  measur*, reach*, extend*, involv*, contain*, includ*, located, situated, arising, entering, entered, passing,
  forming, creating, cause, caused, covering, surround*, terminat*, ending, placed, inserted, applied, continu*,
  accompan*, associated, related, belonging, resulting, leading,
  evaluat*, examin*, assess*, interpret*, consider*, thought, think, describ*, mention*, report*, compar*, correlat*,
  suggest*, represent*, reflect*, compatible, consistent, favor*, favour*, suspect*, suspici*, concern*, exclud*,
  confirm*, attribut*, appear, appeared, appearing, seem*, look*, perform*, obtain*, made, taken, given, known, draw*,
  attention, requir*, need*, warrant*,
  ct, cta, hrct, mri, mr, pet, usg, ultrasound, sonograph*, radiograph*, tomograph*, scan, study, exam, imaging,
  section*, slice, series, window, phase, protocol, technique, contrast, unenhanced, noncontrast, iv, ivcm, artifact*,
  artefact*, motion, optimal*, suboptimal*, review*, limit, limited, cross,
  patient, case, clinic*, laborator*, history, follow, control, today, current*, date, dated, day, week, month, year,
  time, interval, old, recent*, first, further, addition*, terms, respect, result, impression, diagnos*, differential,
  etiolog*, treatment, therapy, available, possibility, learned, appropriate*, similar*, according, together, range,
  west, th, point, millimet*, milimet*, axial, sagittal, coronal,
  mm, cm, ml, hu, diameter, dimension, axis, depth, height, length, craniocaudally, largest, widest, thickest,
  deepest, smaller, shortest, longest, maximum, maximal, number, ap,
  developed, outlook, us, plan, stable, unchanged, persistent, new, newly, residual, yes, positive, presence,
]
# These may stand inside a phrase, and add nothing to it.
empty: [
  significant*, nonspecific, pathologic*, obvious, definite*, distinct, discrete, gross*, prominent, very, highly,
  quite, relatively, clearly, typical, active, sided, type, minor, local, locally, occasional, intense, common,
  dependent, overt, facing, appreciable, non specific,
]
# Nouns that name nothing alone. They stay in a wording, and are ignored when wordings are compared.
light: [
  area, appearance, change, finding, sign, evidence, image, focus, foci, formation, structure, process, pattern,
  feature, character*, nature, form, shape, shaped, amount, degree, component, involvement, view, disease, pathology,
  abnormality, condition, material, localization, configuration, morphology, content, value,
]
# These tell something only together with another word.
vague: [
  lesion, increas*, decreas*, size, sized, densit*, dense, attenuation, thickness, thick, thin, width, wide, calib*,
  wider, volume, loss, contour, margin, border, ratio, index, aeration, ventilation, uptake, enhanc*, distribution,
  course, short, long, high, low, larger, linear, free, secondary, chronic, acute, operation, operated, postoperative,
  post, pre, enlarge*, ground, glass, well, ill, defined, irregular, regular, smooth, heterogen*, homogen*, air,
  position, difference, effect, line, band, acinar, tubular, faint, benign, total, partial, complete,
]
# Calls what it describes normal, like the parser's own words for that.
normal: [open, naturally, preserved, maintained, physiologic*, ordinary, usual, normally, symmetric, symmetrical]
# "Fairly sharp" neither affirms nor denies "sharp".
partly: [fairly, nearly, almost, somewhat, partly, partially, part, semi, borderline]
# A sentence with one of these is about people, not about the scan.
people: [signed, signature, dictated, transcribed, attest*, dr, md, radiologist, resident, attending, physician,
  discussed, communicated, notified, telephone, phone, hospital, thank]
# Anatomy and position, beside the parser's sites.
anatomy: [
  lobe, lobar, segment, segmental, parenchyma, parenchymal, wall, lumen, level, region, zone, field, space, side,
  aspect, portion, pole, base, apex, apexes, apical, basal, basilar, periphery, peripheral*, central*, center, centre,
  neighborhood, vicinity, place, plane, surface, corner, junction, fossa, recess, sinus, leaves, leaf, branch, trunk,
  root, tract, system, organ, gland, body, corpus, corpuscle, head, tail, tip, end, endplate, plate, plateau, tissue,
  soft, fat, duct, vein, venous, vena, cava, node, lymph, column, canal, loge, lodge, locus, bed, midline, half,
  third, floor, opening,
  upper, lower, middle, mid, superior*, inferior*, anterior*, posterior*, medial*, lateral*, proximal*, distal*,
  antero*, postero*, supero*, infero*, medio*, latero*, ascending, descending, transverse, main, major, inner, outer,
  internal, external, deep, superficial, adjacent, neighboring,
  thorax, thoracic, chest, dorsal, lumbar, costal, intercostal, paravertebral, paramediastinal, paracardiac,
  retrosternal, diaphragm*, hemidiaphragm, jugular, cortical, subcapsular, bronchovascular, parahilar, perihilar,
  carina, septal, septa, septum,
]

# Words for one thing. A word under several names stands for all of them: cardiomegaly is `heart` and `enlarged`.
organs:
  lung: [lung|pulmonary|intrapulmonary]
  pleura: [pleura|pleural|pleurae]
  bronchus: [bronchus|bronchi|bronchial|peribronchial]
  trachea: [trachea|tracheal]
  heart: [heart|cardiac|cardiomegaly|cardiothoracic|cto|ctr]
  pericardium: [pericardi*]
  coronaries: [coronary|lad|rca|lcx]
  aorta: [aorta|aortic]
  esophagus: [esophagus|esophageal|oesophagus|oesophageal]
  mediastinum: [mediastinum|mediastinal]
  thyroid: [thyroid|thyromegaly]
  breast: [breast|mammary]
  vertebra: [vertebra*|spine]
  rib: [rib]
  liver: [liver|hepatic|hepato*]
  gallbladder: [gallbladder, gall bladder]
  spleen: [spleen|splenic|splenomegaly|hepatosplenomegaly]
  pancreas: [pancreas|pancreatic]
  adrenal: [adrenal|suprarenal|surrenal]
  kidney: [kidney|renal]
  stomach: [stomach|gastric]
  bowel: [bowel|intestine|intestinal]
  colon: [colon|colonic]
  prostate: [prostate|prostatic|prostatomegaly]
  uterus: [uterus|uterine]
  ovary: [ovary|ovarian]
  brain: [brain|cerebral|intracerebral]
synonyms:
  artery: [artery|arterial|aorta|aortic|coronary|lad|rca|lcx]
  bone: [bone|bony|osseous]
  enlarged: [enlarge*|*megaly]
  decreased: [decreas*|reduc*]
  dilated: [dilat*|ectatic|ectasia]
  margin: [margin|border|contour]
  fluid: [fluid|effusion]
  stone: [stone|calculus|calculi]
  bleeding: [hemorrhag*|haemorrhag*|bleed*]
  swelling: [edema*|oedema*]
  opacity: [opacity|opacification|density]
  infection: [infection|infectious|infective]
  metastasis: [metasta*]
  hiatus: [hiatus|hiatal]
  steatosis: [steatosis|hepatosteatosis]
  unclear: [indistinct, poorly|ill defined]
# Words that together mean another.
compounds:
  size increased: enlarged
  thickness increased: thickening
