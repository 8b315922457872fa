"""The English of questions. Patterns match lower-case words without punctuation, where "_" stands for the finding."""


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


POLITE = word_set("""
    a an the this please is are s there any can could you tell me in on scan ct image
""")
"""The only words that may differ between a question and its wording in the user's table."""

_LOOKS = "(?:is |look |appear |seem |to be |too |abnormally )*"
REWORDINGS = (
    (r"fluid (?:collect\w+ |build ?up )?(?:around|surrounding|outside) (?:the |a |either )?lungs?", "pleural effusion"),
    (rf"heart {_LOOKS}(?:big|large|bigger|larger|enlarged)(?: in size| than normal| than usual)?", "cardiomegaly"),
    (rf"heart {_LOOKS}(?:of )?(?:a )?normal (?:in )?size|normal (?:sized heart|heart size)", "cardiomegaly absent"),
    (rf"(?:heart size|size of the heart) {_LOOKS}(?:within normal limits|normal)", "cardiomegaly absent"),
    (r"(\w+(?:ous|ive|tic)) changes?", r"\1"),
)
SYNONYMS = word_set("""
    enlarged enlargement increased size silhouette fluid cancer scar scarring collapse collapsed ground glass ggo
    infiltrate sliding calcium clot embolus emboli stone
""")
"""The vocabulary's words that stand for the whole of a finding, and not for one kind of it."""
ORGAN_WORDS = {
    "lung": ("pulmonary", "airspace", "parenchyma", "field"),
    "heart": ("cardiac",),
    "aorta": ("aortic", "vascular", "vessel"),
    "liver": ("hepatic",),
    "kidney": ("renal",),
}
OF_A_NODULE = ("Calcification", "Ground-glass opacity", "Spiculation", "Lobulation", "Malignancy")

OPEN = r"how (?:likely|probable)|what about|what is the (?:chance|probability|likelihood)|presence or absence"
"""These ask about presence, and are not answered with yes or no."""
PHRASES = (
    r"yes (?:or )?no|y n|true or false|or not|am i right|(?:it|that) (?:be )?right|right now|at all|one word"
    r"|(?:concern|concerned|concerning|worrying|suspicious|suspicion) (?:for|of)"
    r"|(?:want|need|like|wish) to (?:know|ask)|safe to (?:say|conclude)|(?:shows?|picks?|picked) up"
    r"|looks? like|typical of"
    r"|(?<=^is there )(?:a |any )?concern about|(?<=scan )today|today s(?= scan| ct| study)"
    r"|affected (?:by|with)|(?<=_ )(?:spaces?|cavity|cavities)|(?:on )?(?:either|any) side|in keeping with"
    r"|(?:any|some) (?:degree|amount|kind|form|type|sort|trace) of|one or more|at least one|ma[kd]e out|good reason"
    r"|(?:based|going) (?:on|by)|what you (?:can )?see|to what extent if any|let me know"
    r"|what (?:is|s) your (?:take|verdict|reading)|(?:turn(?:s|ed)?|comes?|came|crops?|pops?) up"
    r"|comes? with|dealing with|after (?:review|look|read|examin|study)\w+"
    r"|(?:raises? )?(?:the |a |any )?possibility of|(?:among|one of) the abnormalities|(?:take|have) a (?:close )?look"
    r"|as far as|(?:to|in) your (?:eye|knowledge|judge?ment)|by any chance|to any (?:degree|extent)"
    r"|(?:hi|hello|thanks|thank you)"
)
ASKS_SIZE = (
    r"how (?:big|large|wide|thick|deep)|how many (?:mm|cm|millimet\w+|centimet\w+)|^measure|what size"
    r"|(?:what|^(?:please )?(?:give|estimate|state|report|tell)|^)"
    r"(?: ?(?:is|are|s|me|the|_|approximate|largest|maximum))* ?(?:size|diameter|dimensions?|measurements?)"
    r"|what (?:does|do)(?= .*measure$)"
)
GRADES = {
    "mild": "mild|small",
    "moderate": "moderate(?: sized?)?|medium(?: sized?)?",
    "severe": "severe|extensive|large|big",
}
BY_SIZE = r"small|large|big|sized?"
_GRADE = "(?:" + "|".join(GRADES.values()) + ")"
ASKS_SEVERITY = (
    rf"how (?:severe|bad|extensive|advanced|marked|much)|{_GRADE}(?: {_GRADE})? or {_GRADE}(?: in size)?"
    r"|(?:what (?:is|s) the|^(?:please )?(?:give|estimate|state|rate) the|^) ?(?:severity|grade|extent|degree)"
    r"|^(?:please )?grade"
)
SIZE_WORDS = r"size|measures?|mm|cm|millimet\w+|centimet\w+|across|largest|biggest|roughly|approximately|estimate"
ASKS_SIDE = (
    r"(?:which|what) (?:is the )?(?:side|half|hemithorax|_(?= (?:is|has|shows|contains|holds)))"
    r"|where|laterality|^side of"
    r"|(?:left|right)(?: sided?| _)?(?: or| right or) (?:on |in )?(?:the )?(?:left|right|both|bilateral)"
    r"|unilateral or bilateral"
)
SIDE_WORDS = r"(?:left|right) or|or (?:both|bilateral)|what|sided?|sides|located|lie|lies|affected|involved|affects?"
BOTH_SIDES = r"bilateral|bilaterally|both (?:sides|_)|left and (?:the )?right|right and (?:the )?left"
ONE_SIDE = r"(?<=the )(?:left|right)|(?:left|right)(?= sided?| _)"  # not as in "Is any fluid left?"
DENIALS = (
    r"(?:free|clear|devoid) (?:of|from)|negative(?: for)?|absent|absence|without|lacks?|lacking"
    r"|ruled? (?:_ )*out|rules out|excluded?|excludes"
)

REGIONS = {"chest": r"chest|thorax|thoracic", "abdomen": r"abdomen|abdominal", "head": r"head"}
"""A question may name the region of its finding, and no other."""
DEFINITE = word_set("the these those his her their my your its s")
OF_PRESENCE = word_set("""
    is are there the this that these those his her their my your its s it in on within scan ct image images study exam
    patient present visible seen evident apparent detected detectable identified noted observed shown demonstrated do
    does can you see show shows be look looks appear appears seem seems or please would
""")
"""All that a yes or no question may say of "the nodule". Anything else asks more than whether there is one."""

_FILLERS = word_set("""
    a an the this that these those there here it its s any some anything anywhere something either such and or is
    are am be been was were do does did has have can could would may might d ve m re i me my we us our
    you your he she his her they their them of in on at for from with within to by as about across among upon
    per regarding inside if whether given so please kindly just simply briefly quickly really actually also
    currently now indeed overall possibly possible likely probable probably perhaps true correct fair accurate
    able sure certain case opinion view scan ct image imaging picture study exam examination volume series
    data dataset tomography computed body patient subject
    person individual radiologist doctor present presence positive visible visibly evident apparent obvious
    noticeable detectable identifiable discernible appreciable demonstrable observable perceptible recognisable
    recognizable manifest existence occurrence evidence sign indication indicator feature finding appearance hint
    suggestion manifestation proof diagnosis area region focus foci radiological radiologic radiographic
    radiologically radiographically visual consistent compatible suggestive indicative characteristic
    diagnostic according question answer impression see seen saw show shown find found spot spotted say said tell
    think thought know believe feel wonder look appear seem exist contain include reveal
    display depict exhibit demonstrate illustrate indicate suggest imply point support confirm verify check assess
    assessment evaluate evaluation examine inspect review analyse analyze screen search determine decide judge
    establish identify identified detect observe notice note recognise recognize visualise visualize appreciate
    discern perceive report mention document diagnose suspect conclude consider call agree suffer having
    got harbour harbor state comment help curious interested provide attach upload represent capture flag
    being towards toward hold bear carry discover uncover
    disclose signal denote affirm prove shows showcase portray reflect
    clearly plainly definitely definite readily presently available scanned obtained
    acquired result record yes honestly carefully anyone someone reader clinician expert physician basis
    reason reasonable infer deduce sight witness instance example proven let searching
""")


def is_filler(word: str) -> bool:
    """Whether a word, in any of its forms, leaves a question's meaning as it is."""
    stems = (word.removesuffix(ending) for ending in ("s", "es", "ed", "ing"))
    return word in _FILLERS or any(len(stem) > 2 and {stem, f"{stem}e"} & _FILLERS for stem in stems if stem != word)
