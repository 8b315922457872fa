"""What happens to a report when its scan is mirrored."""

import re
import unicodedata

_OPPOSITE = {"left": "right", "leftward": "rightward", "leftwards": "rightwards", "lt": "rt", "lul": "rul"}
_OPPOSITE |= {"lll": "rll", "luq": "ruq", "llq": "rlq"}
_OPPOSITE |= {"levoscoliosis": "dextroscoliosis", "levoconvex": "dextroconvex"}
_OPPOSITE |= {right: left for left, right in _OPPOSITE.items()}
_SIDE = re.compile(rf"(?<![^\W_])(?:{'|'.join(_OPPOSITE)})(?![^\W_])", re.IGNORECASE | re.ASCII)
_ONE_SIDED = re.compile(
    r"\b(?:middle[\s-]{1,9}lobe|rml\b|lingul|(?:minor|horizontal)\s{1,9}fissure|bronchus\s{1,9}intermedius"
    r"|intermediate\s{1,9}bronch|apicoposterior|(?:hemi)?azygo|aort[io]c?o?-?pulmonary|atri(?:um|a|al)\b"
    r"|lad\b|lcx\b|rca\b|circumflex|anterior\s{1,9}descending|(?:left|right)\s{1,9}(?:main\s{1,9})?coronary"
    r"|(?:left|right)[\s-]{1,9}(?:sided\s)?(?:heart|aortic)|dextrocardia|situs|mitral|tricuspid|vena\s{1,9}cava|[si]vc\b"
    r"|liver|hepat|gall\s?bladder|spleen|splen|stomach|gastric|pancrea|appendi|sigmoid|ca?ec(?:um|al)|ileoca?ec"
    r"|biliary|bile\b|chol(?:ecyst|edoch|elith|ang)|gallstone|cbd\b|portal(?![\s-]{1,9}(?:venous[\s-]{1,9})?phase)|duoden|pylor|cirrho|steato"
    r"|terminal\s{1,9}ileum|[ad]e?scending\s{1,9}colon|caudate\s{1,9}lobe"
    r"|(?<!lateral\s)(?<!third\s)(?<!fourth\s)(?<!3rd\s)(?<!4th\s)"  # the brain's ventricles have a mirror image
    r"ventric(?!ulo(?:meg|stom|perit)|ular\s{1,9}(?:system|shunt|drain)|les,?\s{1,9}(?:and\s{1,9})?(?:sulci|cistern)))",
    re.IGNORECASE,
)
_OTHER_SIDE_WORDS = (  # in lower case and without accents
    r"(?<!\d )(?<![a-z]{2}/)[lr](?![ -]?(?:spine|shaped)|/o\b| ?[1-5]\b(?! ?[mc]m|\.\d))|\d{1,2}[lr]",  # R hilum, 4R
    r"lft|rg?ht|rgt|[lr](?:[uml]z|[ul]ls|pa|ms?b|ij|[si]pv|ima|aa?|v|h?s|b\d\d?)|o.?clock",
    r"(?!(?:cleft|leftover|(?:b|f|up|out|copy|down)right))[^\W_]{0,20}(?:left|right)[^\W_]*",  # leftsided
    r"(?:la?evo|dextro)(?:scol|con|rot|curv|pos|ver|card)\w*|dext(?:er|r[aiou]m?|rae)|sinist(?:er|r\w*)|sin|[ds]x|dxt|sn",
    r"link(?!ed|ing|age)\w+|recht\w*|li|re(?![-:])|(?:li|re)[oum]l",  # German, Dutch
    r"gauches?|droite?s?|izq\w*|derech\w+|dch[oa]|esq(?:uer\w+)?|direit\w+|destr[oaie]|dret\w?|l[si][dgie]",  # Romance
    r"stang\w*|dre[a]?pt\w*|v[ae]nst\w+|h[oø][gjy]e?r[ae]?|vase[nm]\w*|oike\w+|vasak\w*|parem\w*",  # Romanian, Nordic
    r"lew[aeyo]\w*|praw\w+|v?(?:lev|lav|lijev|prav)(?:[aiouy]|e|e?ho|[eo][mgj]|ou)|desn\w+|kair\w+|desin\w+|kreis\w+",
    r"bal|jobb\w*|sol(?:da\w*)?|sag(?:da\w*)?|kiri|kanan|trai|phai",  # Hungarian, Turkish, Indonesian, Vietnamese
)
_OTHER_SIDE = re.compile(rf"(?<![^\W_])(?:{'|'.join(_OTHER_SIDE_WORDS)})(?![^\W_])")
_OTHER_SCRIPT = re.compile(r"[^\W\d_\0-\u02ff]{2}|[左右]")  # two letters, so that an English µm is none


def swap_sides(text: str) -> str:
    """Exchange left and right, RUL and LUL and the like, keeping their case."""

    def opposite(side: re.Match[str]) -> str:
        other = _OPPOSITE[side[0].lower()]
        if side[0].isupper():
            return other.upper()
        return other.capitalize() if side[0][0].isupper() else other

    return _SIDE.sub(opposite, text)


def has_sided_anatomy(text: str) -> bool:
    """Whether the text names something that lies on one side only, so that `swap_sides` cannot make it fit a mirror."""
    return _ONE_SIDED.search(text) is not None


def has_unread_sides(text: str) -> bool:
    """Whether the text may name a side in a way that `swap_sides` leaves as it is: "L hilum", "linker Oberlappen".

    In doubt it says yes, as for any text in another script.
    """
    plain = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", _SIDE.sub("side", text))).lower()
    return bool(_OTHER_SIDE.search(plain) or _OTHER_SCRIPT.search(plain))
