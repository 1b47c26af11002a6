"""Everything that a declared network output needs, outside its declaration, exists."""

from pathlib import Path
from typing import get_args

import pytest

from eyepost.i18n import messages
from eyepost.output_schema import GRADE, GRADER_OUTPUTS, GRADER_SCORES, MACULAR_RISK, derive_referral_reasons, is_urgent
from eyepost.result import ReferralReason
from eyepost.rules.review import Review
from eyepost_calibration.datasets.labels import read_labels


@pytest.mark.parametrize("output", GRADER_OUTPUTS, ids=lambda output: output.name)
def test_grader_output_has_review_field_reason_and_label_columns(output, tmp_path):
    assert output.name in Review.__struct_fields__
    assert output.referral_reason in get_args(ReferralReason)
    assert output.referral_reason in messages.REFERRAL_REASONS
    for column in output.label_columns:
        (tmp_path / "labels.csv").write_text(f"file,{column}\na.jpg,{output.max_level}\n")
        (label,) = read_labels(tmp_path / "labels.csv", Path(), require_photos=False)
        assert label.get_level(output) == output.max_level


def test_messages_name_every_level():
    assert (len(messages.GRADES), len(messages.MACULAR_RISKS)) == (len(GRADE.levels), len(MACULAR_RISK.levels))


def test_grader_scores_keep_the_order_of_stored_weights():
    stored_order = ("over_0", "over_1", "over_2", "over_3", "oedema_over_0", "oedema_over_1", "other_disease")
    assert GRADER_SCORES[: len(stored_order)] == stored_order


@pytest.mark.parametrize(
    ("grade", "macular_risk", "expected_reasons", "expected_urgent"),
    [
        (None, None, (), False),
        (1, 1, (), False),
        (2, None, ("retinopathy",), False),
        (3, 0, ("retinopathy",), True),
        (0, 2, ("macular_oedema",), True),
    ],
)
def test_levels_give_expected_reasons_and_urgency(grade, macular_risk, expected_reasons, expected_urgent):
    assert derive_referral_reasons(grade, macular_risk) == expected_reasons
    assert is_urgent(grade, macular_risk) == expected_urgent
