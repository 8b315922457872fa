"""What happens to a report when its scan is mirrored."""

import re

_OPPOSITE = {
    "left": "right",
    "leftward": "rightward",
    "leftwards": "rightwards",
    "lt": "rt",
    "lul": "rul",
    "lll": "rll",
}
_OPPOSITE |= {"levoscoliosis": "dextroscoliosis", "levoconvex": "dextroconvex"}
_OPPOSITE |= {right: left for left, right in _OPPOSITE.items()}
_SIDE = re.compile(rf"(?<![^\W_])(?:{'|'.join(_OPPOSITE)})(?![^\W_])", re.IGNORECASE | re.ASCII)
_ONE_SIDED = re.compile(
    r"\b(?:middle[\s-]{1,9}lobe|rml\b|lingul|(?:minor|horizontal)\s{1,9}fissure|bronchus\s{1,9}intermedius"
    r"|intermediate\s{1,9}bronch|apicoposterior|(?:hemi)?azygo|aort[io]c?o?-?pulmonary|ventric|atri(?:um|a|al)\b"
    r"|lad\b|lcx\b|rca\b|circumflex|anterior\s{1,9}descending|(?:left|right)\s{1,9}(?:main\s{1,9})?coronary"
    r"|(?:left|right)[\s-]{1,9}(?:sided\s)?(?:heart|aortic)|dextrocardia|situs|mitral|tricuspid|vena\s{1,9}cava|[si]vc\b"
    r"|liver|hepat|gall\s?bladder|spleen|splen|stomach|gastric|pancrea|appendi|sigmoid|c[a]?ecum)",
    re.IGNORECASE,
)


def swap_sides(text: str) -> str:
    """Exchange left and right, RUL and LUL and the like, keeping their case."""
    return _SIDE.sub(_opposite, text)


def has_sided_anatomy(text: str) -> bool:
    """Whether the text names something that lies on one side only, so that `swap_sides` cannot make it fit a mirror."""
    return _ONE_SIDED.search(text) is not None


def _opposite(match: re.Match[str]) -> str:
    word = match.group()
    other = _OPPOSITE[word.lower()]
    if word.isupper():
        return other.upper()
    return other.capitalize() if word[0].isupper() else other
