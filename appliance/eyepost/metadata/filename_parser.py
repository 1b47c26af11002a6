"""Parse a file name into a patient ID claim, a laterality and a date."""

import re
from dataclasses import replace
from pathlib import PurePosixPath

from eyepost.imaging.formats import SUFFIX_ALIASES, SUFFIXES
from eyepost.metadata.date_parser import TIMESTAMP, parse_dates
from eyepost.metadata.photo_metadata import PhotoMetadata, normalize_patient_id
from eyepost.result import Eye
from eyepost.rules.assignment import IdClaim

_EYE_WORDS: dict[str, Eye | None] = {
    **dict.fromkeys(("r", "od", "right", "derecho"), "right"),
    **dict.fromkeys(("l", "os", "oi", "left", "izquierdo"), "left"),
    "ou": None,
}
_SEPARATORS = "_ .-"
_FILLER = re.compile(r"colou?r|eye|ojo|macula|disc|(oct ?)?report|infrared|red-?free|visible", re.IGNORECASE)
_MODALITY = re.compile(r"oct|ir|f?af|fa|rf|fundus|image", re.IGNORECASE)  # filler only after a timestamp
_SERIAL = re.compile(r"(?<=.)[_-](sn|serial|eidon|drs|drsplus)[_-]?\d{3,}$", re.IGNORECASE)
_COUNTER = re.compile(
    r"(img|image|imagen|dsc[fn]?|pic|pict|picture|photo|foto|capture|fundus|retina|untitled|unknown)[\d_ -]*",
    re.IGNORECASE,
)
# Generated names that are not followed by an eye word: a DICOM file ID or UID, a phone's counter, a UUID.
_GENERATED = re.compile(r"im\d{5,}|(pxl|shot)[\d_ -]*|\d+(\.\d+){4,}|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.I)
_CAMERA_DIRECTORY = re.compile(r"\D*|\d{3}[A-Z_][A-Z\d_]{4}|(19|20)\d\d([-_]?(0[1-9]|1[0-2]))?|0[1-9]|[12]\d|3[01]")
_KNOWN_SUFFIXES = (*SUFFIXES.values(), *SUFFIX_ALIASES, ".tmp", ".part")
_SUFFIX = re.compile(f"({'|'.join(map(re.escape, _KNOWN_SUFFIXES))})+$", re.IGNORECASE)


def make_printable(name: str) -> str:
    """Return `name` with undecodable file-system bytes replaced, so that it can be stored and shown."""
    return name.encode(errors="replace").decode()


def strip_suffixes(name: str) -> str:
    """Return `name` without its trailing image, ZIP and temporary-file suffixes."""
    return _SUFFIX.sub("", name)


def parse_filename(name: str, pattern: str | None = None) -> PhotoMetadata:
    """Parse `name`, which may start with directories. `pattern` is the site's `inbox.name_pattern`."""
    path = PurePosixPath(name)
    default = _parse_stem(strip_suffixes(path.name))
    directory = path.parent.name
    if default.id_claim == IdClaim() and not (_CAMERA_DIRECTORY.fullmatch(directory) or TIMESTAMP.fullmatch(directory)):
        default = replace(default, id_claim=IdClaim(is_unusable=True, candidates=(directory,)))
    if pattern is None:
        return default
    for text in (path.name, name):
        for subject in (strip_suffixes(text), text):
            if match := re.fullmatch(pattern, subject, re.IGNORECASE):
                return _read_groups(match.groupdict(), default)
    if patient_id := default.id_claim.patient_id:
        return replace(default, id_claim=IdClaim(is_unusable=True, candidates=(patient_id,)))
    return default


def _read_groups(groups: dict[str, str | None], default: PhotoMetadata) -> PhotoMetadata:
    patient_id = normalize_patient_id(groups["patient"])
    metadata = PhotoMetadata(
        IdClaim(patient_id, is_unusable=bool(groups["patient"]) and patient_id is None),
        acquisition_dates=parse_dates(groups.get("date")),
    )
    if "eye" not in groups:
        return replace(metadata, eye=default.eye, eye_conflict=default.eye_conflict)
    eye = _EYE_WORDS.get((groups["eye"] or "").lower())
    return replace(metadata, eye=eye, eye_conflict=bool(groups["eye"]) and eye is None)


def _parse_stem(stem: str) -> PhotoMetadata:
    stem = re.sub(r"( - copy| copy| ?\(\d+\))+$", "", stem, flags=re.IGNORECASE)
    eye_words = _find_eye_words(stem)
    eyes = {_EYE_WORDS[match.group().strip().lower()] for match in eye_words}
    eye = next(iter(eyes)) if len(eyes) == 1 else None
    prefix, suffix = (stem[: eye_words[0].start()], stem[eye_words[-1].end() :]) if eye_words else (stem, "")
    prefix = prefix.strip(_SEPARATORS)
    prefix_timestamps = _find_timestamps(prefix)
    segments = _split_at_timestamps(prefix, prefix_timestamps)
    if eye_words and stem[eye_words[0].end() : eye_words[-1].start()].strip(_SEPARATORS):
        claim = IdClaim(is_unusable=True)  # in `smith_r_0042_OS`, the first eye word may be an initial
    elif len(prefix_timestamps) > 1:
        claim = IdClaim(is_unusable=True)  # either date may be the ID
    elif _is_counter(segments, has_eye_word=bool(eye_words)):
        # Digits after the eye word count the shots, unless nothing precedes it: `R_007` may be patient 007.
        remainder = "_".join(_split_at_timestamps(suffix, _find_timestamps(suffix)))
        has_no_id = not remainder or (bool(prefix) and remainder.isdigit() and len(remainder) <= 3)
        claim = IdClaim() if has_no_id else IdClaim(is_unusable=True, candidates=(remainder,))
    elif eye_words and len(segments) == 1 and not _SERIAL.search(segments[0]):
        patient_id = normalize_patient_id(segments[0])
        claim = IdClaim(patient_id, is_unusable=patient_id is None)
    else:
        first_segment = _SERIAL.sub("", segments[0])
        # EIDON writes `surname-name-id-timestamp-serial`.
        candidates = (first_segment, first_segment.rpartition("-")[2]) if "eidon" in prefix else (first_segment,)
        claim = IdClaim(is_unusable=True, candidates=candidates)
    timestamps = prefix_timestamps or _find_timestamps(suffix)
    dates = parse_dates(timestamps[-1]["date"]) if timestamps else ()
    return PhotoMetadata(claim, eye, bool(eye_words) and eye is None, dates)


def _find_eye_words(stem: str) -> list[re.Match[str]]:
    """Split on underscores first, so that an ID such as `L-204` stays whole."""
    for token_pattern in (r"[^_]+", r"[^_\s.-]+"):
        if matches := [m for m in re.finditer(token_pattern, stem) if m.group().strip().lower() in _EYE_WORDS]:
            return matches
    return []


def _find_timestamps(text: str) -> list[re.Match[str]]:
    """Return the timestamps in `text`, except digit runs that are more likely part of an ID."""

    def is_timestamp(match: re.Match[str]) -> bool:
        if not match["date"]:
            return match.group() != text
        if not parse_dates(match["date"]):
            return False
        if match["time"] or not match["date"].isdigit():
            return True
        neighbours = text[match.start() - 1 : match.start()] + text[match.end() : match.end() + 1]
        is_year_first = match["separator"] is not None
        return "-" not in neighbours and (is_year_first or match.group() != text)

    return list(filter(is_timestamp, TIMESTAMP.finditer(text)))


def _split_at_timestamps(text: str, timestamps: list[re.Match[str]]) -> list[str]:
    """Return the non-empty parts of `text` around `timestamps`, without filler words."""
    bounds = [0, *(index for match in timestamps for index in match.span()), len(text)]
    segments = []
    for start, end in zip(bounds[::2], bounds[1::2], strict=True):
        tokens = text[start:end].strip(_SEPARATORS).split("_")
        retained = [t for t in tokens if not (_FILLER.fullmatch(t) or (start and _MODALITY.fullmatch(t)))]
        segments.append("_".join(retained))
    return list(filter(None, segments))


def _is_counter(segments: list[str], has_eye_word: bool) -> bool:
    text = "_".join(segments)
    return not text or bool(_COUNTER.fullmatch(text) or (not has_eye_word and _GENERATED.fullmatch(text)))
