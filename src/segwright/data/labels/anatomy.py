"""Tell from a structure's name whether it is a lesion, a vessel or an organ, and on which side it lies."""

import re

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]|\+")
_LESION = re.compile(
    r"tumou?r|lesion|cancer|neoplas|metasta|nodul|polyp|cyst\b|cysts|(?<!st)(?<!str)(?<!chromos)(?<!\bs)omas?\b|edema"
    r"|necro|infarct|stroke|emorrhag|bleed|effusion|pneumothorax|embol|thromb|aneurysm|plaque|calcific|calcul|fractur"
    r"|enhancing|opacit|consolidat|abscess|ulcer|exudate|hyperintens|fibrosis|stenos|infect|covid|pneumoni|diseas"
    r"|abnormal|injur|defect|emphysem|atelect|ischa?em|suspic|\bi?[gcpi]tv"
    r"|\b(mets?|mass(es)?|stones?|scars?|tears?|drusen|ca|wmh|hcc|rcc|pdac|dcis|ggo|ich|gbm)\b"
)
_VESSEL = re.compile(r"vessel|vascul|arter|\bveins?\b|capillar|airway|bronch|coronar|\bducts?\b|dendrit|neurite")
_ORGAN = re.compile(
    r"brain|cerebr|cerebell|hippocamp|thalam|amygdal|caudate|putamen|pallid|pituitar|chiasm|cochlea|optic|retina|matter"
    r"|parotid|mandib|maxill|lacrimal|thyroid|laryn|pharyn|glott|constrict|tongue|oral cav|esophag|trache|spinal|carina"
    r"|plexus|heart|ventric|atri(um|al)|myocard|pericard|aort|vena|liver|spleen|kidney|renal|pancrea|bladder|stomach"
    r"|duoden|jejun|ileum|bowel|intestin|colon|sigmoid|rectum|prostat|seminal|vesicle|penile|urethra|ureter|uterus"
    r"|cervix|vagina|ovar|testi|breast|lung|femur|femor|tibia|fibula|patella|humer|scapul|clavic|stern|vertebr|sacr|pelvi"
    r"|skull|muscle|glute|psoas|autochthon|cartilage|menisc|gland|nerve|\b(eyes?|globes?|lens(es)?|lips?|cord|ribs?|hips?"
    r"|anus|skin|bones?|discs?|body|lv|rv|myo|csf|ivc|svc)\b"
)
_QUALIFIER = re.compile(r"[lr]t|left|right|prv|oar|[lr][uml]l|ant|post|sup|inf")
_SIDES = {"l": "left", "lt": "left", "r": "right", "rt": "right"}


def is_lesion(name: str) -> bool:
    """Return whether the name is that of something which a healthy person lacks, or of a target of radiotherapy."""
    return bool(_LESION.search(_spell_out(name)) or _LESION.search(name.lower().replace("_", " ")))


def is_vessel(name: str) -> bool:
    """Return whether the name is that of a tree of tubes."""
    return bool(_VESSEL.search(_spell_out(name))) and not is_lesion(name)


def is_organ(name: str) -> bool:
    """Return whether the name is that of normal anatomy. With an unknown abbreviation, it may be a disease's."""
    abbreviations = [] if name.isupper() else re.findall(r"(?<![A-Za-z])[A-Z]{2,}(?![a-z])", name)
    is_plain = all(_ORGAN.search(word) or _QUALIFIER.fullmatch(word) for word in map(str.lower, abbreviations))
    return (bool(_ORGAN.search(_spell_out(name))) or is_vessel(name)) and is_plain and not is_lesion(name)


def side_key(name: str) -> str | None:
    """Return a key that `Parotid_L`, `Lt Parotid` and `LeftParotid` share, or None unless an organ has one side."""
    words = [_SIDES.get(word, word) for word in _spell_out(name).split()]
    sides = [word for word in words if word in _SIDES.values()]
    is_numbered = re.search(r"(?<![a-z])[lr]\d", name, re.IGNORECASE)  # as the vertebra L1
    if len(sides) != 1 or is_numbered or not is_organ(name):
        return None
    return f"{sides[0]} {''.join(word for word in words if word != sides[0])}"


def _spell_out(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()
