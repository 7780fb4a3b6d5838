"""Maps a label's name to the standard codes of a DICOM segment. Every code comes from pydicom's dictionary."""

import re
from dataclasses import dataclass
from functools import cache

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

SIDES = {"left": codes.SCT.Left, "right": codes.SCT.Right}
STOP_WORDS = {"of", "the", "structure"}
SYNONYMS = {
    "l": "left",
    "lt": "left",
    "r": "right",
    "rt": "right",
    "vertebrae": "vertebra",
    "oesophagus": "esophagus",
    "clavicula": "clavicle",
    "bowel": "intestine",
    "ivc": "inferior vena cava",
    "postcava": "inferior vena cava",
    "svc": "superior vena cava",
    "brachiocephalic": "innominate",
    "arteries": "artery",
    "brainstem": "brain stem",
}
PHRASE_REPLACEMENTS = {
    r"\bgall bladder": "gallbladder",
    r"\bvena\b(?! cava)": "vein",
    r"^heart (?=atrium|ventricle)": "",
    r"\b(without|excluding) .*|\bnon? \w+": "",  # what a name excludes does not describe the segment
}
# Words that a name can have and the standard's term not, or the reverse.
OPTIONAL_WORDS = ("gland", "muscle", "bone")
# With these, left and right name two different structures, each with its own code.
UNPAIRED_WORDS = {"ventricle", "atrium", "coronary", "hepatic"}
# Regular expressions for one word. The first match wins, so "tumor necrosis" is necrosis.
LESION_TYPES = {
    r"o?edema": codes.SCT.Edema,
    r"necro(sis|tic)": codes.SCT.Necrosis,
    r"cysts?": codes.SCT.Cyst,
    r"metasta\w+|mets": codes.SCT.NeoplasmSecondary,
    r"tumou?rs?|neoplasms?|cancers?|gtv\w?|\w*(carcin|sarc|gli|blast|meningi|lymph|melan|aden|schwann)omas?": (
        codes.SCT.Neoplasm
    ),
    r"ha?emorrhages?|ha?ematomas?|bleed(ing)?": codes.SCT.Hemorrhage,
    r"nodules?": codes.SCT.Nodule,
    r"abscess(es)?": codes.SCT.Abscess,
    r"embol(us|i|ism)": codes.SCT.Embolus,
    r"mass(es)?": codes.SCT.Mass,
    r"lesions?|infarct\w*|enhancing": codes.SCT.Lesion,
}
# For a name that the standard lacks, such as "portal and splenic vein".
GENERIC_TYPES = {
    r"veins?": codes.SCT.Vein,
    r"artery": codes.SCT.Artery,
    r"vessels?": codes.SCT.BloodVessel,
    r"vertebra": codes.SCT.Vertebra,
    r"nerves?": codes.SCT.Nerve,
    r"muscles?|gluteus|(ilio)?psoas|autochthon": codes.SCT.SkeletalMuscle,
    r"nodes?": codes.SCT.LymphNode,
}


@dataclass(frozen=True)
class SegmentCodes:
    category: Code
    property_type: Code
    laterality: Code | None = None  # of `anatomic_region` if there is one, and else of `property_type`
    anatomic_region: Code | None = None  # where a lesion is


def _split_words(name: str) -> list[str]:
    """Split snake case, camel case or plain text into lowercase words."""
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return [word for word in re.findall(r"[^\W_]+", spaced.lower()) if word not in STOP_WORDS]


def _normalize_name(name: str) -> list[str]:
    text = " ".join(SYNONYMS.get(word, word) for word in _split_words(name))
    for pattern, replacement in PHRASE_REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    return text.split()


@cache
def _build_anatomy_index() -> dict[frozenset[str], Code]:
    """Index the anatomy and tissue terms, with their synonyms, by their words in any order."""
    concepts = codes.SCT.concepts
    body_structures = {code.value for code in concepts.values() if code.meaning.endswith("(body structure)")}
    # Common tissue types, anatomic regions, and anatomical segmentation types. Later meanings are preferred.
    listed = [code for group in (codes.CID7166, codes.CID4, codes.CID7192) for code in group.concepts.values()]
    candidates = [code for code in concepts.values() if code.value in body_structures] + listed
    # An organ shares its code with the site of an endoscope in it, such as "Endo-renal".
    by_value = {code.value: code for code in candidates if not re.search(r"^Endo-|\(body structure\)", code.meaning)}
    terms = [*concepts.items(), *((code.meaning, code) for code in listed)]
    return {frozenset(_split_words(term)): by_value[code.value] for term, code in terms if code.value in by_value}


def _find_anatomy(words: list[str]) -> Code | None:
    index = _build_anatomy_index()
    exact = frozenset(word for word in words if not word.isdigit())
    singular = frozenset(word.removesuffix("s") for word in exact)
    keys = [exact, singular, *(exact ^ {word} for word in OPTIONAL_WORDS)]
    return next((index[key] for key in keys if key in index), None) if exact else None


def _match_word(words: list[str], codes_by_pattern: dict[str, Code]) -> Code | None:
    """Return the code of the first pattern that matches one of `words`."""
    for pattern, code in codes_by_pattern.items():
        if any(re.fullmatch(pattern, word) for word in words):
            return code
    return None


def _find_lesion_site(words: list[str]) -> Code | None:
    others = [word for word in words if _match_word([word], LESION_TYPES) is None]
    return _find_anatomy(others) or _find_anatomy(others[:1])


def find_segment_codes(name: str) -> SegmentCodes:
    """Return the codes for a label's `name`. A name that matches no term is tissue, with its laterality."""
    words = _normalize_name(name)
    sides = SIDES.keys() & words
    laterality = SIDES[sides.pop()] if len(sides) == 1 else None
    unsided = [word for word in words if word not in SIDES]
    if lesion_type := _match_word(words, LESION_TYPES):
        site = _find_lesion_site(unsided)
        if site and "and" in words:  # an organ together with its lesions
            return SegmentCodes(codes.SCT.AnatomicalStructure, site, laterality)
        return SegmentCodes(codes.SCT.MorphologicallyAbnormalStructure, lesion_type, laterality, site)
    anatomy = _find_anatomy(unsided)
    prefers_sided_term = anatomy is None or not UNPAIRED_WORDS.isdisjoint(words)
    if prefers_sided_term and (sided_anatomy := _find_anatomy(words)):
        return SegmentCodes(codes.SCT.AnatomicalStructure, sided_anatomy)
    if anatomy := anatomy or _match_word(words, GENERIC_TYPES):
        return SegmentCodes(codes.SCT.AnatomicalStructure, anatomy, laterality)
    return SegmentCodes(codes.SCT.Tissue, codes.SCT.Tissue, laterality)
