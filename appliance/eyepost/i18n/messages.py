"""Message IDs for reason codes, grades and outcomes, shared by the command line, the page, the slip and the export."""


def N_(text: str) -> str:
    """Mark `text` for message extraction and return it unchanged; it is translated when rendered."""
    return text


_SEND_AGAIN = N_("Send the photo again, or take a new one.")
_USE_COLOUR = N_("Take a colour photo of the retina.")

# For each reason code: the cause, and what the operator should do.
REASONS = {
    "blurred": (N_("The photo is blurred."), N_("Refocus. Ask the patient to blink, then hold still.")),
    "dark": (N_("The photo is too dark."), N_("Darken the room and let the eyes rest, or raise the flash.")),
    "bright": (N_("The photo is too bright."), N_("Lower the flash.")),
    "hazy": (N_("The photo is hazy."), N_("Centre on the pupil, correct the distance, and clean the lens.")),
    "obscured": (
        N_("A shadow, lid or glare covers the retina."),
        N_("Ask for wide-open eyes, centre on the pupil, and darken the room."),
    ),
    "off_centre": (N_("The disc or the macula is out of frame."), N_("Ask the patient to look at the target.")),
    "too_small": (N_("The photo has too few pixels."), N_("Send the full-size photo, not a thumbnail.")),
    "multiple_fields": (N_("The file holds more than one photo."), N_("Send each photo as a file of its own.")),
    "no_field": (N_("The picture has no round field of retina."), _USE_COLOUR),
    "not_colour": (N_("The picture is not in colour."), _USE_COLOUR),
    "not_retina": (N_("The picture is not a colour fundus photo."), _USE_COLOUR),
    "empty": (N_("The file is empty."), _SEND_AGAIN),
    "truncated": (N_("The file is cut off."), _SEND_AGAIN),
    "damaged": (N_("The file is damaged."), _SEND_AGAIN),
    "cannot_open": (N_("The file cannot be opened."), _SEND_AGAIN),
    "no_picture": (N_("The file holds no picture."), _USE_COLOUR),
    "unsupported": (N_("This type of file cannot be read."), N_("Set the camera to save JPEG, PNG, TIFF or DICOM.")),
    "too_large": (N_("The file is too large."), N_("Set the camera to save smaller files.")),
    "set_aside": (N_("Grading failed twice on this photo, so it was set aside."), N_("Take a new photo.")),
}
GRADES = (
    N_("No apparent retinopathy"),
    N_("Mild retinopathy"),
    N_("Moderate retinopathy"),
    N_("Severe retinopathy"),
    N_("Proliferative retinopathy"),
)
MACULAR_RISKS = (N_("No sign of macular oedema"), N_("Some risk of macular oedema"), N_("High risk of macular oedema"))
OUTCOMES = {
    "refer_urgent": N_("Refer urgently to the eye clinic"),
    "refer": N_("Refer to the eye clinic"),
    "ungradable": N_("Refer: an eye could not be graded"),
    "incomplete": N_("Not finished"),
    "no_referral": N_("No referral"),
}
REFERRAL_REASONS = {
    "retinopathy": N_("signs of retinopathy"),
    "macular_oedema": N_("risk of macular oedema"),
    "other_disease": N_("signs of another eye disease"),
    "ungradable": N_("no gradable photo"),
}
EYES = {"right": N_("Right eye"), "left": N_("Left eye")}
LESIONS = {
    "microaneurysm": N_("Microaneurysm"),
    "haemorrhage": N_("Haemorrhage"),
    "hard_exudate": N_("Hard exudate"),
    "soft_exudate": N_("Soft exudate"),
}
DRIFTS = {
    "unfamiliar": N_("This camera's photos are unlike those that the model learnt from. Tell the programme lead."),
    "changed": N_("Recent photos look different from earlier ones. Check the camera's lens and settings."),
    "retakes": N_("Unusually many photos need a retake. Check the lens, the flash and the room's light."),
    "referrals": N_("The share of referrals is unusual. Tell the programme lead."),
}
DISCLAIMER = N_("Automatic screening for diabetic retinopathy only. Not a diagnosis, and not a cleared medical device.")
